"""A decoding step as one CUDA launch."""
