"""`--effort best`: improves a model that is already written."""
