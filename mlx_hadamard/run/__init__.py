"""Internal. Generating, chatting and serving, on mlx-lm's own loops."""
