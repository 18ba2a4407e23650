"""The error that a user can mend."""


class InputError(ValueError):
    """A model, file or setting cannot be used. The message names the cause and the cure."""
