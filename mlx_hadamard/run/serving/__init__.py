"""The OpenAI-compatible server: HTTP on a thread of its own, and MLX on the main thread."""
