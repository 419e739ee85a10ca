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


class ContextLengthError(RequestError):
    """Agents recognise OpenAI's opening words, and compact their history when they see them."""

    def __init__(self, tokens: int, context: int, param: str) -> None:
        message = (
            f"This model's maximum context length is {context} tokens, answer included. "
            f"However, the prompt has at least {tokens} tokens; shorten it."
        )
        super().__init__(message, param, "context_length_exceeded")
        self.tokens = tokens
        self.context = context
