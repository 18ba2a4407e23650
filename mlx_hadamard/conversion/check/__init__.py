"""Reads back what was written, and scores it beside stock rounding."""
