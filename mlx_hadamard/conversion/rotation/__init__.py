"""Moves Hadamard rotations and input scales into the weights."""
