"""Where answers come from: a model loaded here, or a running server."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from typer import Context, Option

from unmask.cli import options
from unmask.decoding.choose import Effort
from unmask.errors import UnmaskError
from unmask.frontend.deltas import ReasoningDelta
from unmask.frontend.runtime import Options, Runtime
from unmask.model import Messages, Model
from unmask.progress import say
from unmask.reply import Frame
from unmask.request import Settings, parse

SystemOption = Annotated[str | None, Option(metavar="TEXT", help="A system prompt.")]
MaxTokensOption = Annotated[int | None, Option(help="Until the answer ends if left out.")]
TemperatureOption = Annotated[float | None, Option(help="0 is greedy.  [default: the model's own, or 0.75]")]
EffortOption = Annotated[Effort | None, Option(help="How long the model thinks before it answers.")]
UrlOption = Annotated[str | None, Option("--url", metavar="URL", help="Ask a running server, and load nothing.")]
KeyOption = Annotated[str | None, Option(metavar="KEY", help="For --url.  [default: UNMASK_API_KEY, on this machine]")]


@dataclass(frozen=True)
class Ending:
    tokens: int
    passes: int | None
    reason: str | None
    warning: str | None


# Any reasoning; then frames, each replacing the last, or else pieces of text that add up; then the ending.
AnswerStream = Generator[ReasoningDelta | Frame | str | Ending]


class AnswerSource(Protocol):
    settings: dict[str, Any]

    def answer(self, messages: Messages, diffusing: bool) -> AnswerStream:
        """Closing it cancels the request."""


class LocalSource:
    def __init__(self, runtime: Runtime, settings: dict[str, Any]) -> None:
        self.settings = settings
        self._model = Model(runtime)
        self._chats = runtime.tokenizer.template.exists

    def answer(self, messages: Messages, diffusing: bool) -> AnswerStream:
        prompt = messages if self._chats else "\n\n".join(message["content"] for message in messages)
        with self._model.stream(prompt, diffusing=diffusing, **self.settings) as stream:
            for chunk in stream:
                if chunk.reasoning_content:
                    yield ReasoningDelta(chunk.reasoning_content)
                if shown := chunk.frame if diffusing else chunk.text:
                    yield shown
            reply = stream.reply()
        yield Ending(reply.usage.completion_tokens, reply.timings.forward_passes, reply.finish_reason, reply.warning)


def open_source(command: Context) -> AnswerSource:
    settings = options.given(command, Settings)
    params = command.params
    parse(Settings, settings)  # before a model is downloaded
    if params["url"] is None:
        runtime = options.open_runtime(command)
        say(*runtime.describe())
        return LocalSource(runtime, settings)

    from unmask.cli.terminal.remote import RemoteSource

    for name, value in (options.given(command, Options) | {"revision": params["revision"]}).items():
        if name not in settings and value not in (None, "auto", False):
            raise UnmaskError(
                f"--{name.replace('_', '-')} is for a model that is loaded here; leave out either it or --url."
            )
    model = options.named_model(command)
    return RemoteSource(params["url"], params["api_key"], settings | {"model": model})


def opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []
