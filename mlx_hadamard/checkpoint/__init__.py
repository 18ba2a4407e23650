"""Internal. Finding, checking and loading a model's folder."""
