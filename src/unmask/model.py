"""The public Python API."""

import dataclasses
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from unmask import editing
from unmask.errors import RequestError
from unmask.frontend import blanks
from unmask.frontend.chat import prepare_chat
from unmask.frontend.choices import Choices
from unmask.frontend.completion import prepare_completion
from unmask.frontend.deltas import chunks_of
from unmask.frontend.interface import Prepared
from unmask.frontend.runtime import DEFAULT_MODEL, Options, Runtime
from unmask.reply import Chunk, Reply
from unmask.request import ChatRequest, CompletionRequest, Settings, parse

Messages = Sequence[Mapping[str, Any]]


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> "Model":
    """Loads a model by its hub name or from a folder.

    The options are the command line's: variant, decoding, denoiser, weights, backend, device, threads, context and
    prefix_cache_mb.
    """
    return Model(Runtime(model, parse(Options, options)))


class Stream(Iterator[Chunk]):
    """Yields text as it settles. Closing it, or dropping it, cancels the request."""

    def __init__(self, runtime: Runtime, prepared: Prepared, n: int = 1) -> None:
        self._runtime = runtime  # the engine lives as long as a stream does
        self._news = news = threading.Event()
        self._choices = Choices([prepared] * n, lambda _: news.set())
        self._unread: deque[Chunk] = deque()
        weakref.finalize(self, self._choices.cancel)

    def __next__(self) -> Chunk:
        while not self._unread:
            if self._choices.replies:
                raise StopIteration
            self._news.wait()
            self._news.clear()
            try:
                news = self._choices.drain()
            except BaseException:
                self._news.set()  # asking again must raise again, not wait
                raise
            self._unread += (chunk for index, deltas in news.items() for chunk in chunks_of(deltas, index))
        return self._unread.popleft()

    def reply(self) -> Reply:
        """Waits for the end, and returns the whole reply."""
        with self:
            deque(self, maxlen=0)
        first, *others = self._choices.replies
        return dataclasses.replace(first, others=others) if others else first

    def close(self) -> None:
        self._choices.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Model:
    """A loaded model. Calls from several threads are batched together.

    Every method takes the settings of the HTTP routes, such as max_tokens, temperature, response_format and tools.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def name(self) -> str:
        return self._runtime.checkpoint.name

    @property
    def decoding(self) -> str:
        return self._runtime.decoding

    @property
    def context(self) -> int:
        return self._runtime.context

    def chat(self, messages: Messages | str, **settings: Any) -> Reply:
        """Answers a conversation. A string stands for one message from the user."""
        conversation = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._stream_chat(conversation, settings).reply()

    def complete(self, prompt: str | Sequence[int], suffix: str | None = None, **settings: Any) -> Reply:
        """Continues text or token ids as they are, with no chat template. With a suffix, writes what lies between."""
        return self._stream_prompt(prompt, suffix, settings).reply()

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
        parts = {"region": region, "instruction": instruction, "before": before, "after": after, "history": history}
        asked, own = parse(editing.Edit, parts), parse(Settings, settings)
        return Stream(self._runtime, editing.edit(self._runtime, asked, own), own.n).reply()

    def apply(self, original: str, update: str, **settings: Any) -> Reply:
        """Merges an update, in which `// ... existing code ...` stands for what is unchanged, into a file's text."""
        asked, own = parse(editing.Update, {"original": original, "update": update}), parse(Settings, settings)
        return Stream(self._runtime, editing.apply(self._runtime, asked, own), own.n).reply()

    def fill(self, text: str | Sequence[str | Mapping[str, int]], **settings: Any) -> Reply:
        """Fills the blanks of a text together. In a string they are runs of three or more underscores."""
        asked = parse(blanks.Fill, {"text": text, **settings})
        return Stream(self._runtime, blanks.fill(self._runtime, asked), asked.n).reply()

    def close(self) -> None:
        """Stops the engine. Requests that are still running fail."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream_chat(self, messages: object, settings: dict[str, Any]) -> Stream:
        request = parse(ChatRequest, settings | {"messages": messages})
        return Stream(self._runtime, prepare_chat(self._runtime, request), request.n)

    def _stream_prompt(self, prompt: object, suffix: object, settings: dict[str, Any]) -> Stream:
        request = parse(CompletionRequest, settings | {"prompt": prompt, "suffix": suffix})
        if editing.asks_for_gap(request.prompt, request.suffix):
            prepared = editing.fim(self._runtime, request.prompt, request.suffix or "", request)
        else:
            prepared = prepare_completion(self._runtime, request.prompt, request)
        return Stream(self._runtime, prepared, request.n)
