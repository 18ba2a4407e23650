"""A model as data: typed operations from the embedding to the head, and their interpreter."""
