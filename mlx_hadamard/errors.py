"""The error that a user can mend."""


class InputError(ValueError):
    """A model, file or setting cannot be used. The message names the cause and the cure."""


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote in a message."""
    return (str(error).strip() or repr(error)).splitlines()[0]
