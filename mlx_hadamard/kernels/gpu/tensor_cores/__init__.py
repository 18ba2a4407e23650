"""CUDA's launches that read packed weights where they lie, most of them on the tensor cores."""
