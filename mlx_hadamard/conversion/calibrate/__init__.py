"""Measures the source: its text, its layers' inputs, and how much each layer matters."""
