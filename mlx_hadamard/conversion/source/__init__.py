"""Opens the model to convert, and finds out how its layers are wired."""
