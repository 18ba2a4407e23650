"""Internal. The packed cache of keys and values, and installing it in a model."""
