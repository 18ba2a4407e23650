"""Internal. One matrix in, packed codes out."""
