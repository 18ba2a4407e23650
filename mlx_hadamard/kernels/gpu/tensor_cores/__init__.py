"""CUDA's launches that multiply packed weights on the tensor cores."""
