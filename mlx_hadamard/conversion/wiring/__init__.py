"""Finds out what can be folded into any architecture's weights, and proves it by a trial."""
