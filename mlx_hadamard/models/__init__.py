"""Internal. What each family looks like, the checkpoint format, and loading."""
