"""One run of `unmask train`: write text, learn from it, judge the result.

Everything that a run has done so far lies in the folder `unfinished` beside its output, so the same command
resumes it after a crash.
"""

import contextlib
import dataclasses
import itertools
import json
import shutil
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch

from unmask import system
from unmask.backends.choose import attach_denoiser
from unmask.backends.interface import Sampling
from unmask.backends.torch.backend import TorchBackend
from unmask.checkpoint.denoiser import FILE_NAME, DenoiserWeights, Recipe
from unmask.errors import UnmaskError
from unmask.model import Model
from unmask.runtime import Runtime
from unmask.storage import read_json, replacing
from unmask.text.loops import loops
from unmask.training.corpus import Corpus
from unmask.training.examples import Examples
from unmask.training.network import untrained
from unmask.training.progress import Display
from unmask.training.questions import Questions
from unmask.training.trainer import Trainer
from unmask.training.writer import ANSWER_TOKENS, Writer

FORMAT_VERSION = "1"
_WRITING_SHARE = 0.45  # of the time budget
_JUDGING_SHARE = 0.02
_MOST_TEXT_BYTES = 32 << 30
_ANSWERS_PER_SHARD = 32
_LEAST_PROMPTS = 8  # however short the budget


class Run:
    def __init__(
        self, runtime: Runtime, out: Path, seconds: float, prompts: Sequence[str] | None, start: DenoiserWeights | None
    ) -> None:
        self._runtime = runtime
        self._checkpoint = runtime.checkpoint
        self._out = out / FILE_NAME
        self._folder = out / "unfinished"
        self._seconds = seconds
        self._questions = Questions(runtime, prompts)
        self._start = start
        self._recipe = start.recipe if start else default_recipe(runtime)
        self._device = runtime.backend.device if isinstance(runtime.backend, TorchBackend) else torch.device("cpu")
        self._on_gpu = self._device.type != "cpu"
        self._display = Display(seconds)

    def complete(self, overwrite: bool) -> dict[str, Any]:
        """Returns the record of this leg, which the denoiser's file also holds."""
        system.keep_freed_memory()
        torch.set_num_threads(self._runtime.options.threads)
        with self._claim(overwrite), self._display:
            corpus = Corpus(self._folder / "text")
            trainer = self._trainer(corpus)
            self._train(trainer, corpus)

            weights, candidate = trainer.weights(), self._folder / FILE_NAME
            weights.save(candidate, self._checkpoint)
            leg = {
                "prompts": corpus.prompts_used,
                "answer_tokens": corpus.answer_tokens,
                "blocks": trainer.blocks,
                "writing_minutes": round(corpus.seconds / 60, 1),
                "training_minutes": round(trainer.seconds / 60, 1),
                **self._judge(candidate),
            }
            dataclasses.replace(weights, legs=[*weights.legs, leg]).save(self._out, self._checkpoint)
        shutil.rmtree(self._folder, ignore_errors=True)
        return leg

    @contextlib.contextmanager
    def _claim(self, overwrite: bool) -> Iterator[None]:
        """Makes sure that the folder is this run's, and nobody else's while it lasts."""
        path = self._folder / "run.json"
        plan = {
            "version": FORMAT_VERSION,
            "fingerprint": self._checkpoint.fingerprint,
            "recipe": self._recipe.to_json(),
        }
        if path.exists():
            if read_json(path) != plan:
                raise UnmaskError(f"{self._folder} holds a different unfinished run; finish it, or delete the folder.")
            self._display.say(f"Resuming the run in {self._folder}")
        elif self._out.exists() and not overwrite:
            raise UnmaskError(f"{self._out} exists; improve it with --from {self._out.parent}, or pass --overwrite.")
        else:
            with replacing(path) as file:
                file.write(json.dumps(plan).encode())
        try:
            with filelock.FileLock(self._folder / "lock", timeout=0):
                yield
        except filelock.Timeout:
            raise UnmaskError(f"Another process is training in {self._folder}; wait for it, or use --out.") from None

    def _trainer(self, corpus: Corpus) -> Trainer:
        path = self._folder / "checkpoint.safetensors"
        if path.exists():
            return Trainer.resume(path, self._checkpoint, self._device)
        self._write(corpus)
        if self._start:
            start = dataclasses.replace(self._start, shortlist=corpus.shortlist(also=self._start.shortlist))
        else:
            sample = [corpus[index] for index in range(min(len(corpus), 64))]
            start = untrained(self._recipe, self._checkpoint, sample, corpus.shortlist())
        return Trainer(start, self._checkpoint, self._device, path)

    def _write(self, corpus: Corpus) -> None:
        """Has the model answer prompts that no earlier leg has used, until its time or its share of the disk is up."""
        first = sum(leg["prompts"] for leg in self._start.legs) if self._start else 0
        most_bytes = min(_MOST_TEXT_BYTES, (shutil.disk_usage(self._folder).free + corpus.bytes) // 2)
        used, saved_at = corpus.prompts_used, time.monotonic()

        def spent() -> float:
            return corpus.seconds + time.monotonic() - saved_at

        def prompts() -> Iterator[tuple[list[int], Sampling]]:
            nonlocal used
            while (spent() < _WRITING_SHARE * self._seconds and corpus.bytes < most_bytes) or used < _LEAST_PROMPTS:
                used += 1
                yield self._questions.for_training(first + used - 1)

        self._display.show("Writing", spent(), f"{corpus.answer_tokens:,} tokens")
        answers = Writer(self._runtime, self._recipe.taps, self._on_gpu).answers(prompts())
        while shard := list(itertools.islice(answers, _ANSWERS_PER_SHARD)):
            corpus.append(shard, used, time.monotonic() - saved_at)
            saved_at = time.monotonic()
            self._display.show("Writing", spent(), f"{corpus.answer_tokens:,} tokens")
        if not corpus:
            raise UnmaskError("Every answer was empty or a loop; give the model other prompts, or more time.")

    def _train(self, trainer: Trainer, corpus: Corpus) -> None:
        seconds = max((1 - _JUDGING_SHARE) * self._seconds - corpus.seconds, self._seconds / 4)
        # A short run needs its steps more than it needs them to be steady.
        blocks = 2048 if self._on_gpu else 512 if seconds > 900 else 128
        recent: list[tuple[float, float]] = []

        def report(loss: float, run: float) -> None:
            recent[:] = [*recent[-19:], (loss, run)]
            loss, run = (sum(column) / len(recent) for column in zip(*recent, strict=True))
            detail = f"step {trainer.steps:,}, loss {loss:.3f}, expects {run:.2f} right per block"
            self._display.show("Training", corpus.seconds + trainer.seconds, detail)

        trainer.train(Examples(corpus, self._recipe.block, self._device), blocks, seconds, report)

    def _judge(self, denoiser: Path) -> dict[str, Any]:
        """Tokens per pass in real, greedy decoding of held-out prompts, with the saved int8 weights and without."""
        runtime, model, began = self._runtime, Model(self._runtime), time.monotonic()
        attach_denoiser(runtime.backend, self._checkpoint, denoiser, runtime.options.threads)
        drafters = (runtime.backend.denoiser, None)
        tokens = answers = 0
        passes = [0, 0]
        for index in self._questions.held_out():
            if answers >= 2 and time.monotonic() - began > _JUDGING_SHARE * self._seconds:
                break
            self._display.show("Judging", self._seconds, f"held-out prompt {index + 1}")
            prompt, replies = self._questions.encoded(index), []
            for drafter in drafters:
                runtime.backend.denoiser = drafter
                replies.append(model.complete(prompt, max_tokens=ANSWER_TOKENS, temperature=0, cache_prompt=False))
            if not loops(replies[0].text):
                answers, tokens = answers + 1, tokens + len(replies[0].token_ids) - 1
                passes = [total + reply.timings.forward_passes for total, reply in zip(passes, replies, strict=True)]
        with_it, without = (round(tokens / total, 2) if total else None for total in passes)
        return {"held_out_answers": answers, "tokens_per_pass": with_it, "context_alone": without}


def default_recipe(runtime: Runtime) -> Recipe:
    """Taps in the middle, late and at the end; and never wider than the model, which matters for tiny ones."""
    model = runtime.checkpoint.architecture
    taps = sorted({max(0, round(share * model.layers) - 1) for share in (0.5, 0.8, 1)})
    width = min(384, -(-model.hidden // 64) * 64)
    return Recipe(tuple(taps), width, mlp=2 * width, refinement_mlp=8 * width // 3)
