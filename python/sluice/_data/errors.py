"""Problems that the user is told of, with no traceback."""


class InputError(Exception):
    """The user's files or settings cannot be used. The message is all that the user sees."""


class RecordError(Exception):
    """A record is malformed. The message completes 'line 7 of "a.jsonl" ...'."""


class UnusableRecordError(Exception):
    """A well-formed record gives nothing to train on, so it is dropped. Worded likewise."""


class WorkerError(Exception):
    """A worker process or a reward function has failed. The message is all that the user sees."""


def summary(problem: BaseException) -> str:
    """The first line of a library's message."""
    return str(problem).strip().partition("\n")[0] or type(problem).__name__


def excerpt(value: object) -> str:
    """The start of a user's value, for a message."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
