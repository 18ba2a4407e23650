"""One scheduler under `generate`, `chat` and `serve`: sequences, prefill, sampling and drafts."""
