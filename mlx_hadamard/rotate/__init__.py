"""Internal. The Hadamard transform, and how it is folded into weights and statistics."""
