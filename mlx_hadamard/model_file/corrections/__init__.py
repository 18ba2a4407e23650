"""Makes mlx-lm's architectures compute what transformers does. `table.py` lists them."""
