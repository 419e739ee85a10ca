"""The public Python API."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from unmask.reply import Chunk, Reply
from unmask.request import Conversation, Prompt, Settings, parse
from unmask.runtime import DEFAULT_MODEL, Options, Runtime

Messages = Sequence[Mapping[str, Any]]


def load(model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> "Model":
    """Loads a model by its hub name or from a folder.

    The options are the command line's: decoding, denoiser, weights, backend, device, threads, context and
    prefix_cache_mb.
    """
    return Model(Runtime(model, parse(Options, options)))


class Stream(Iterator[Chunk]):
    """Yields text as it settles. Closing it, or dropping it, cancels the request."""

    def __init__(self, runtime: Runtime, prompt: Sequence[int], settings: Settings, continues: bool) -> None:
        self._runtime = runtime  # the engine lives as long as a stream does
        self._news = news = threading.Event()
        self._generation = runtime.start(prompt, settings, lambda _: news.set(), continues)
        self._reply: Reply | None = None
        weakref.finalize(self, self._generation.cancel)

    def __next__(self) -> Chunk:
        while self._reply is None:
            self._news.wait()
            chunk = self._drain()
            if chunk.text or chunk.token_ids:
                return chunk
        raise StopIteration

    def reply(self) -> Reply:
        """Waits for the end, and returns the whole reply."""
        with self:
            while self._reply is None:
                next(self, None)
        return self._reply

    def close(self) -> None:
        self._generation.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _drain(self) -> Chunk:
        self._news.clear()
        try:
            chunk, self._reply = self._generation.drain()
        except BaseException:
            self._news.set()  # asking again must raise again, not wait
            raise
        return chunk


class Model:
    """A loaded model. Calls from several threads are batched together.

    Every method takes these settings: max_tokens, temperature, top_p, top_k, seed, stop, ignore_eos, decoding and
    cache_prompt.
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

    def complete(self, prompt: str | Sequence[int], **settings: Any) -> Reply:
        """Continues text or token ids as they are, with no chat template."""
        return self._stream_prompt(prompt, settings).reply()

    def stream(self, prompt: Messages | str | Sequence[int], **settings: Any) -> Stream:
        """Like `chat` for a list of messages, and like `complete` for text or token ids."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return self._stream_chat(prompt, settings)
        return self._stream_prompt(prompt, settings)

    def close(self) -> None:
        """Stops the engine. Requests that are still running fail."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stream_chat(self, messages: object, settings: dict[str, Any]) -> Stream:
        prompt = self._runtime.encode_chat(parse(Conversation, {"messages": messages}).messages)
        return Stream(self._runtime, prompt, parse(Settings, settings), continues=False)

    def _stream_prompt(self, prompt: object, settings: dict[str, Any]) -> Stream:
        tokens = self._runtime.encode_prompt(parse(Prompt, {"prompt": prompt}).prompt)
        return Stream(self._runtime, tokens, parse(Settings, settings), continues=True)
