"""The errors that the command line shows as one message, with no traceback."""


class InputError(ValueError):
    """A file, name or setting from the user is wrong. The message names it, the cause and the cure.

    The command line prints the message alone and exits with status 2.
    """


class DivergedError(RuntimeError):
    """Training met a run of steps that were not finite."""


class KernelError(RuntimeError):
    """A kernel does not match its reference on this device."""
