"""Quantizes the source, one stage after another."""
