"""The CUDA and Metal back end. Its kernel sources are in `src/`."""
