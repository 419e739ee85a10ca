"""Errors that users can act on. Each message is one sentence that names the cause and the remedy."""


class UnmaskError(Exception):
    """Something given to unmask, or around it, is wrong."""


class RequestError(UnmaskError, ValueError):
    """A request cannot be served as it stands. `param` and `code` are as in OpenAI's errors."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class UnavailableError(UnmaskError):
    """Nothing is wrong with the request, but what would answer it has stopped."""
