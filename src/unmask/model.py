"""The public Python API."""

import asyncio
import contextlib
import gc
import os
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, ParamSpec, Self, overload

from unmask import editing, system
from unmask.errors import RequestError, UnavailableError
from unmask.frontend import blanks
from unmask.frontend.chat import prepare_chat
from unmask.frontend.completion import prepare_completion
from unmask.frontend.decisions import PreparedDecisions
from unmask.frontend.runtime import DEFAULT_MODEL, Options, Runtime
from unmask.library.install import open_model
from unmask.reply import Reply
from unmask.request import ChatRequest, CompletionRequest, Settings, parse
from unmask.request.decisions import DecisionRequest
from unmask.stream import Stream

Messages = Sequence[Mapping[str, Any]]
Arguments = ParamSpec("Arguments")


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> "Model":
    """Loads a model of the library, of the catalogue or on the hub, or from a folder or a GGUF file.

    The options are the command line's: revision, variant, decoding, draft_model, denoiser, weights, backend, device,
    compile, threads, context and prefix_cache_mb.
    """
    revision = options.pop("revision", None)
    return Model(open_model(model, parse(Options, options), revision))


def _awaitable(begin: Callable[Arguments, Stream]) -> Callable[Arguments, Coroutine[Any, Any, Reply]]:
    """Tokenising and compiling a grammar take time too, so even the start is made on a thread."""

    async def answer(*arguments: Arguments.args, **settings: Arguments.kwargs) -> Reply:
        stream = await asyncio.to_thread(begin, *arguments, **settings)
        return await stream.areply()

    return answer


class Model:
    """A loaded model. Calls from several threads are batched together.

    Every method takes the settings of the HTTP routes, such as max_tokens, temperature, response_format and tools.
    One that gives a reply has a twin for `await`, as `chat` has `achat`.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._loaded: Runtime | None = runtime
        self._process = os.getpid()
        self.name = runtime.checkpoint.name
        self.decoding: str = runtime.decoding
        self.context = runtime.context

    def chat(self, messages: Messages | str, **settings: Any) -> Reply:
        """Answers a conversation. A string stands for one message from the user."""
        return self.stream_chat(messages, **settings).reply()

    def stream_chat(self, messages: Messages | str, **settings: Any) -> Stream:
        """Like `chat`, as the answer is written."""
        return self._stream_chat(messages, settings)

    @overload
    def complete(self, prompt: str | Sequence[int], suffix: str | None = None, **settings: Any) -> Reply: ...

    @overload
    def complete(
        self, prompt: list[str] | list[list[int]], suffix: str | None = None, **settings: Any
    ) -> list[Reply]: ...

    def complete(self, prompt: Sequence[Any], suffix: str | None = None, **settings: Any) -> Reply | list[Reply]:
        """Continues text or token ids as they are, with no chat template. With a suffix, writes what lies between.

        A list of prompts is batched, and gives a list of replies.
        """
        if not _is_batch(prompt):
            return self._stream_prompt(prompt, suffix, settings).reply()
        with contextlib.ExitStack() as running:
            streams = [running.enter_context(self._stream_prompt(own, suffix, settings)) for own in prompt]
            return [stream.reply() for stream in streams]

    @overload
    async def acomplete(self, prompt: str | Sequence[int], suffix: str | None = None, **settings: Any) -> Reply: ...

    @overload
    async def acomplete(
        self, prompt: list[str] | list[list[int]], suffix: str | None = None, **settings: Any
    ) -> list[Reply]: ...

    async def acomplete(self, prompt: Sequence[Any], suffix: str | None = None, **settings: Any) -> Reply | list[Reply]:
        with contextlib.ExitStack() as running:
            streams = [
                running.enter_context(await asyncio.to_thread(self._stream_prompt, own, suffix, settings))
                for own in (prompt if _is_batch(prompt) else [prompt])
            ]
            replies = [await stream.areply() for stream in streams]
        return replies if _is_batch(prompt) else replies[0]

    def stream(self, prompt: Messages | str | Sequence[int], suffix: str | None = None, **settings: Any) -> Stream:
        """Like `chat` for a list of messages, and like `complete` for text or token ids."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            if suffix:
                raise RequestError("suffix goes with a text, not with messages; leave it out.", "suffix")
            return self._stream_chat(prompt, settings)
        return self._stream_prompt(prompt, suffix, settings)

    def edit(
        self,
        region: str,
        instruction: str = "",
        *,
        before: str = "",
        after: str = "",
        history: str = "",
        **settings: Any,
    ) -> Reply:
        """Rewrites a region of a file as instructed, or else as the diffs in `history` suggest."""
        return self.stream_edit(region, instruction, before=before, after=after, history=history, **settings).reply()

    def stream_edit(
        self,
        region: str,
        instruction: str = "",
        *,
        before: str = "",
        after: str = "",
        history: str = "",
        **settings: Any,
    ) -> Stream:
        """Like `edit`, as the answer is written."""
        parts = {"region": region, "instruction": instruction, "before": before, "after": after, "history": history}
        asked = parse(editing.Edit, parts)
        own = parse(Settings, settings)
        return Stream(self._runtime, editing.edit(self._runtime, asked, own), own.n)

    def apply(self, original: str, update: str, **settings: Any) -> Reply:
        """Merges an update, in which `// ... existing code ...` stands for what is unchanged, into a file's text."""
        return self.stream_apply(original, update, **settings).reply()

    def stream_apply(self, original: str, update: str, **settings: Any) -> Stream:
        """Like `apply`, as the answer is written."""
        asked = parse(editing.Update, {"original": original, "update": update})
        own = parse(Settings, settings)
        return Stream(self._runtime, editing.apply(self._runtime, asked, own), own.n)

    def fill(self, text: str | Sequence[str | Mapping[str, int]], **settings: Any) -> Reply:
        """Fills the blanks of a text together. In a string they are runs of three or more underscores."""
        return self._stream_fill(text, **settings).reply()

    def _stream_fill(self, text: str | Sequence[str | Mapping[str, int]], **settings: Any) -> Stream:
        asked = parse(blanks.Fill, {"text": text, **settings})
        return Stream(self._runtime, blanks.fill(self._runtime, asked), asked.n)

    def decide(self, state: Any, questions: Mapping[str, Mapping[str, Any]], **settings: Any) -> Reply:
        """Answers typed questions about a text or some JSON with probabilities, in the reply's `decisions`."""
        return self._stream_decide(state, questions, **settings).reply()

    def _stream_decide(self, state: Any, questions: Mapping[str, Mapping[str, Any]], **settings: Any) -> Stream:
        asked = parse(DecisionRequest, {"state": state, "questions": questions, **settings})
        return Stream(self._runtime, PreparedDecisions(self._runtime, asked))

    achat = _awaitable(stream_chat)
    aedit = _awaitable(stream_edit)
    aapply = _awaitable(stream_apply)
    afill = _awaitable(_stream_fill)
    adecide = _awaitable(_stream_decide)

    def close(self) -> None:
        """Stops the engine, and gives back the model's memory. Requests that are still running fail."""
        if self._loaded and self._process == os.getpid():
            self._loaded.close()
            self._loaded = None
            gc.collect()
            system.release_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _runtime(self) -> Runtime:
        if self._loaded is None:
            raise UnavailableError("The model has been closed; load it again.")
        if self._process != os.getpid():
            raise UnavailableError("The model's threads did not survive a fork; load it again in this process.")
        return self._loaded

    def _stream_chat(self, messages: object, settings: dict[str, Any]) -> Stream:
        conversation = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        request = parse(ChatRequest, settings | {"messages": conversation})
        return Stream(self._runtime, prepare_chat(self._runtime, request), request.n, settings.get("response_format"))

    def _stream_prompt(self, prompt: object, suffix: object, settings: dict[str, Any]) -> Stream:
        request = parse(CompletionRequest, settings | {"prompt": prompt, "suffix": suffix})
        if editing.asks_for_gap(request.prompt, request.suffix):
            prepared = editing.fim(self._runtime, request.prompt, request.suffix or "", request)
        else:
            prepared = prepare_completion(self._runtime, request.prompt, request)
        return Stream(self._runtime, prepared, request.n, settings.get("response_format"))


def _is_batch(prompt: Sequence[Any]) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
