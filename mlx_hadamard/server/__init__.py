"""OpenAI's protocol over the engine: HTTP on a thread of its own, and MLX on the main thread."""
