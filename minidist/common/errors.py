"""The two ways in which a call fails: the caller asked for something wrong, or the engine cannot go on."""


class InvalidArgument(ValueError):
    """A bad argument or an impossible request. Nothing was queued, and the engine goes on."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class UnknownName(InvalidArgument, TypeError):
    """A name that nothing would read. For a keyword, Python's own error would be a `TypeError`."""


class PromptTooLong(InvalidArgument):
    """The prompt does not fit in the context. A client may shorten it and try again."""


class EngineError(RuntimeError):
    """The engine cannot go on. The message names the rank and the cause."""
