"""Internal. Reading documents, and cutting them into windows of tokens."""
