"""Writes the output folder, and publishes it."""
