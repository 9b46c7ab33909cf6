"""The commands turn these errors into an exit status and a message with no traceback."""


class UserError(ValueError):
    """The user's config, data or files are at fault: exit 2. The message gives the place, the cause and a hint."""


class TrainingError(RuntimeError):
    """A run cannot go on, for a cause that the message explains in full: exit 1."""


class Stopped(BaseException):
    """The command stopped on request, and repeating it carries on: exit 75."""


class StoppedTogether(Stopped):
    """All ranks raise this at the same point, so they can still leave their process group in good order."""


EXPLAINED = {TrainingError: 1, UserError: 2, Stopped: 75}


def is_explained(error: BaseException) -> bool:
    return isinstance(error, tuple(EXPLAINED))


def exit_status(error: BaseException) -> int:
    return next((status for kind, status in EXPLAINED.items() if isinstance(error, kind)), 1)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, since torch's can run to pages."""
    return str(error).strip().partition("\n")[0]
