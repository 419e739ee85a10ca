"""Where the time of a `verified` cycle goes: draft, check, take."""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

from unmask.backends.native.backend import NativeBackend
from unmask.decoding.speculative.denoiser import DenoiserDrafter
from unmask.decoding.speculative.draft_model.drafter import ModelDrafter
from unmask.frontend.runtime import Runtime
from unmask.model import Model


class _Stopwatch:
    """Charges the time of a call to its part, less that of the timed calls within it."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._within = 0.0

    def timing(self, part: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any) -> Any:
            before, began = self._within, time.perf_counter()
            result = call(*args)
            took = time.perf_counter() - began
            self.seconds[part] = self.seconds.get(part, 0) + took - (self._within - before)
            self._within = before + took
            return result

        return timed


def profile(runtime: Runtime, prompts: Sequence[str], max_tokens: int) -> dict[str, float]:
    """Milliseconds, as means over all cycles. Prompts are cached first, so that reading is no part of it."""
    backend = runtime.backend
    drafter = runtime.engine.drafter
    assert isinstance(backend, NativeBackend)
    parts: list[tuple[object, str, str]] = [
        (backend.stack, "run", "the model's layers"),
        (backend, "logits", "the model's head"),
        (backend, "run", "embedding and sampling"),
        (drafter, "propose", "growing the tree"),
    ]
    if isinstance(drafter, ModelDrafter):
        small = drafter.model.backend
        assert isinstance(small, NativeBackend)
        parts += [(small, "run", "the draft model's layers"), (small, "logits", "the draft model's head")]
        drafter = drafter.model.drafter
    if isinstance(drafter, DenoiserDrafter):
        parts += [(drafter.denoiser, name, "the denoiser's block") for name in ("observe", "denoise")]
        parts += [(drafter.denoiser, "refine", "the denoiser's head")]

    model = Model(runtime)
    watch = _Stopwatch()
    total, cycles = 0.0, 0
    for prompt in prompts:
        model.chat(prompt, max_tokens=1)
        with contextlib.ExitStack() as patches:
            for owner, name, part in parts:
                patches.enter_context(mock.patch.object(owner, name, watch.timing(part, getattr(owner, name))))
            began = time.perf_counter()
            cycles += 1 + model.chat(prompt, max_tokens=max_tokens, temperature=0).timings.forward_passes
            total += time.perf_counter() - began
    seconds = watch.seconds | {"engine and text": total - sum(watch.seconds.values())}
    return {part: 1000 * own / cycles for part, own in seconds.items()}
