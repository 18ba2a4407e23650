"""Internal. Each family's description, and the fast path."""
