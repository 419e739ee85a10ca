"""A loaded model with its engine running: what the Python API, the server and the trainer all stand on."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import ConfigDict, Field

from unmask import _core, system
from unmask.backends.choose import SPARE_PAGES, BackendName, WeightType, admit, open_backend
from unmask.backends.interface import PAGE, Backend, pages_for
from unmask.backends.native.backend import NativeBackend
from unmask.constraints.grammar import Vocabulary
from unmask.decoding.choose import Decoding, Effort, decodings_of, open_decoder
from unmask.decoding.decoder import Decoder, GenerationParams
from unmask.decoding.speculative.choose import DraftFiles, find_drafter, open_drafter
from unmask.decoding.speculative.draft_model.drafter import ModelDrafter
from unmask.decoding.speculative.drafter import Drafter
from unmask.engine import Engine
from unmask.errors import ContextLengthError, RequestError, UnmaskError
from unmask.families.architecture import Architecture
from unmask.loading import hub
from unmask.loading.converted import open_checkpoint
from unmask.loading.download import Needs
from unmask.loading.tokenizer import Tokenizer
from unmask.request import Fields

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
_CACHED_TOKENS = 4 * 4608  # four conversations of 4,000 tokens, and their answers


class Options(Fields):
    model_config = ConfigDict(extra="forbid")

    decoding: Decoding = "auto"
    variant: Literal["mdlm", "bd3lm", "2.0", "2.1"] | None = None
    denoiser: str | Path | None = None
    draft_model: str | Path | None = None
    weights: WeightType | None = None
    backend: BackendName = "auto"
    device: str | None = None
    compile: bool = False
    threads: int = Field(default_factory=system.default_threads, ge=1, le=1024)
    context: int | None = Field(default=None, ge=2)
    prefix_cache_mb: int | None = Field(default=None, ge=0)


class Neighbours(NamedTuple):
    """The other models of a process."""

    machine: _core.Machine | None  # their pool of threads
    make_room: Callable[[int], None]  # returns once they leave so many bytes of the memory


class Runtime:
    def __init__(
        self,
        source: str | os.PathLike[str],
        options: Options,
        cache_share: float = 1.0,
        neighbours: Neighbours | None = None,
    ) -> None:
        """Replicas on one machine each take a `cache_share` of the memory that is there for KV cache."""
        machine, make_room = neighbours or (None, lambda _: None)
        self.budget = system.memory_bytes()
        self.options = options
        self.source = os.fspath(source)
        self.checkpoint = checkpoint = open_checkpoint(self.source, options.variant, self._admit)
        limit = checkpoint.architecture.max_context
        if options.context and options.context > limit:
            raise UnmaskError(f"{checkpoint.name} has a context of {limit} tokens; ask for no more than that.")
        wanted = options.context or checkpoint.architecture.context
        checkpoint.stretch_to(wanted)
        self.tokenizer = Tokenizer(checkpoint)
        self.vocabulary = Vocabulary(self.tokenizer, checkpoint.architecture.vocabulary)

        needs = self._admit(checkpoint.architecture)
        spare_memory = self.budget - (0 if needs.on_gpu else needs.memory)
        self.drafts = find_drafter(checkpoint, spare_memory, options.denoiser, options.draft_model)
        self.least_memory = needs.memory + self.drafts.memory
        make_room(self.budget if needs.on_gpu else self.least_memory)  # on a GPU, a model has no neighbours
        self.backend = self._open_backend(cache_share, machine)
        self.machine = self.backend.machine if isinstance(self.backend, NativeBackend) else None
        # The cache counts in full, although it is backed only as it is written: so a model is the same in any company.
        cache_bytes = self.backend.page_count * self.backend.page_bytes
        self.memory = self.budget if needs.on_gpu else min(self.budget, self.least_memory + cache_bytes)
        self.on_gpu = needs.on_gpu
        self.context = min(wanted, (self.backend.page_count - SPARE_PAGES) * PAGE)
        if options.context and self.context < options.context:
            raise UnmaskError(f"Memory allows a context of only {self.context} tokens; ask for no more than that.")
        self.decodings = decodings_of(self.backend)
        self.decoding = self.decodings[0]
        self.decoding = self.choose(options.decoding)

        make_room(self.memory)
        drafter = open_drafter(self.drafts, checkpoint, self.backend, self.tokenizer)
        self.engine = Engine(self.backend, drafter, self._prefix_cache_bytes())
        self.on_close = contextlib.ExitStack()
        self.on_close.callback(self.engine.close)
        self.close = weakref.finalize(self, self.on_close.close)  # also at exit, so that no pass is left half done
        system.release_freed_memory()

    def _admit(self, architecture: Architecture) -> Needs:
        options = self.options
        return admit(architecture, options.backend, options.device, options.weights, options.compile)

    def _open_backend(self, cache_share: float, machine: _core.Machine | None) -> Backend:
        options = self.options
        drafts = self.drafts
        placement = (options.backend, options.device, options.weights, options.threads)
        own_denoiser = None if drafts.model else drafts.denoiser
        return open_backend(
            self.checkpoint,
            *placement,
            options.context,
            own_denoiser,
            drafts.memory,
            cache_share,
            machine,
            options.compile,
        )

    def _prefix_cache_bytes(self) -> int:
        if self.options.prefix_cache_mb is not None:
            return self.options.prefix_cache_mb << 20
        return min(pages_for(_CACHED_TOKENS), self.backend.page_count) * self.backend.page_bytes

    def describe(self) -> list[str]:
        """What was chosen, for the user to read at start-up."""
        variant = f" (variant {self.checkpoint.variant})" if self.checkpoint.variant else ""
        lines = [f"{self.checkpoint.name}{variant} on {self.backend.description}, context {self.context}"]
        if note := self.checkpoint.repacking_note(self.backend.weights):
            lines.append(note)
        if self.decoding == "plain":
            return [*lines, "Plain decoding: one token a pass"]
        if self.decoding == "diffusion":
            return [*lines, "Diffusion decoding: several tokens a pass, refined from noise"]
        lines.append(f"Speculative decoding (verified), {self.engine.drafter.description}")
        if self.drafts.remark:
            lines.append(self.drafts.remark)
        elif type(self.engine.drafter) is Drafter and not (self.options.denoiser or self.options.draft_model):
            lines.append(
                f"For more speed, name a small --draft-model, or run: unmask train {self.source.partition('@')[0]}"
            )
        return lines

    def choose(self, asked: Decoding) -> Decoding:
        if asked != "auto" and asked not in self.decodings:
            kind = "not a diffusion checkpoint" if asked == "diffusion" else "a diffusion checkpoint"
            message = f"{self.checkpoint.name} is {kind}; use {' or '.join(self.decodings)} decoding."
            raise RequestError(message, "decoding")
        return self.decoding if asked == "auto" else asked

    def open_decoder(
        self, decoding: Decoding, params: GenerationParams, diffusion: Mapping[str, Any] | None, effort: Effort | None
    ) -> Decoder:
        return open_decoder(decoding, params, self.backend, self.engine.drafter, diffusion, effort)

    def use_denoiser(self, path: Path | None) -> None:
        """For requests from now on, while none is running."""
        self.engine.drafter = open_drafter(DraftFiles(denoiser=path), self.checkpoint, self.backend, self.tokenizer)

    def draft_prompt(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        """A conversation in the draft model's own template. Empty if there is none, or it refuses these messages."""
        if isinstance(drafter := self.engine.drafter, ModelDrafter):
            with contextlib.suppress(RequestError):
                return drafter.model.tokenizer.encode_chat(messages)
        return []

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with whatever can change an answer: the weights, their revision and type, and unmask's version."""
        revision: object = self.checkpoint.folder.name
        if hub.is_local(self.source):  # it has none, and the checkpoint's fingerprint reads only first rows
            revision = self.checkpoint.config.values, [file.path.stat().st_mtime_ns for file in self.checkpoint.files]
        parts = (self.checkpoint.fingerprint, revision, self.backend.weights, importlib.metadata.version("unmask"))
        return f"fp_{hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}"

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], **variables: Any) -> list[int]:
        """`messages` and `variables` are as the chat template takes them."""
        try:
            self._refuse_oversized(sum(len(message["content"]) for message in messages), "messages")
            return self.checked(self.tokenizer.encode_chat(messages, self.context, **variables), "messages")
        except RecursionError:
            raise RequestError("A tool or an earlier call is nested too deeply; flatten it.", "messages") from None

    def encode_prompt(self, prompt: str | Sequence[int]) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_oversized(len(prompt), "prompt")
            prompt = self.tokenizer.encode(prompt, limit=self.context)
        return self.checked(list(prompt), "prompt")

    def _refuse_oversized(self, characters: int, param: str) -> None:
        """Spares the tokenizer a text that could not fit even as its longest tokens."""
        if characters > 4 * self.context and characters > self.context * self.tokenizer.longest_token:
            raise ContextLengthError(characters // self.tokenizer.longest_token, self.context, param)

    def checked(self, tokens: list[int], param: str) -> list[int]:
        if len(tokens) >= self.context:
            raise ContextLengthError(len(tokens), self.context, param)
        if not tokens:
            raise RequestError("The prompt is empty; give the model something to continue.", param)
        vocabulary = self.checkpoint.architecture.vocabulary
        if not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise RequestError(f"The prompt holds an unknown token; use ids from 0 to {vocabulary - 1}.", param)
        return tokens
