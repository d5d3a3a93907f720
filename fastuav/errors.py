"""The error that means "your input is wrong"."""


class InputError(ValueError):
    """A file, name or setting from the user is wrong. The message names it, the cause and the cure.

    The command line prints the message alone and exits with status 2.
    """
