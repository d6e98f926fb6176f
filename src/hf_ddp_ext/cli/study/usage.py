"""The error that `hf-ddp study` prints without a traceback."""


class UsageError(Exception):
    """The storage, the study or a value cannot be used. The message has the cause and the remedy."""
