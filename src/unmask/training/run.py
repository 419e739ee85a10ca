"""One run of `unmask train` or `unmask convert`: write text, learn from it, judge the result.

Everything that a run has done so far lies in the folder `unfinished` beside its output, so the same command
resumes it after a crash, with any number of processes.
"""

import contextlib
import itertools
import shutil
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import torch

from unmask import system
from unmask.backends.torch.backend import TorchBackend
from unmask.errors import UnmaskError
from unmask.frontend.runtime import Runtime
from unmask.training.corpus import Corpus
from unmask.training.folder import Plan, RunFolder
from unmask.training.objective import Learner, Leg, Objective
from unmask.training.progress import Display
from unmask.training.questions import Question, Questions
from unmask.training.team import Team
from unmask.training.trainer import Trainer, TrainingBudget
from unmask.training.writer import Writer

_JUDGING_SHARE = 0.02  # of the time budget
_MAX_TEXT_BYTES = 32 << 30
_ANSWERS_PER_SHARD = 32
_MIN_PROMPTS = 8  # however short the budget
_BRIEF_S = 900
_DIFFERENCES = {
    "fingerprint": "for another model",
    "recipe": "with another recipe",
    "after": "that starts from other weights",
    "text": "on other prompts or conversations",
}


class Run:
    def __init__(
        self,
        runtime: Runtime,
        objective: Objective,
        questions: Questions,
        out: Path,
        budget: TrainingBudget,
        team: Team,
    ) -> None:
        self._runtime = runtime
        self._objective = objective
        self._questions = questions
        self._out = out / objective.file_name
        self._folder = RunFolder(self._out)
        self._budget = budget
        self._team = team
        self._device = runtime.backend.device if isinstance(runtime.backend, TorchBackend) else torch.device("cpu")
        self._display = Display(None if budget.steps else budget.seconds, silent=not team.leads)

    def complete(self, overwrite: bool) -> Leg | None:
        """The leading process returns the record of this leg, which the saved file also holds."""
        system.keep_freed_memory()
        torch.set_num_threads(self._runtime.options.threads)
        with self._claim(overwrite) if self._team.leads else contextlib.nullcontext(), self._display:
            learner, leg = self._train(self._text())
            self._team.disband()
            if not self._team.leads:
                return None
            learner.save(self._folder.candidate, self._objective.legs)
            leg |= self._objective.judge(self._folder.candidate, self._held_out())
            learner.save(self._out, [*self._objective.legs, leg])
        self._folder.clear()
        return leg

    @contextlib.contextmanager
    def _claim(self, overwrite: bool) -> Iterator[None]:
        """Makes sure that the folder is this run's, and nobody else's while it lasts."""
        folder = self._folder
        plan = {
            "fingerprint": self._runtime.checkpoint.fingerprint,
            "recipe": self._objective.recipe,
            "after": self._objective.legs,
            "text": self._questions.digest,
        }
        if not folder.begun:
            self._check_result_is_free(overwrite)
        with folder.locked():
            if folder.begun and self._resumes(folder.read_plan(), plan):
                self._display.say(f"Resuming the run in {folder.path}")
            else:
                self._check_result_is_free(overwrite)
            folder.write_plan(plan)
            yield

    def _check_result_is_free(self, overwrite: bool) -> None:
        if self._out.exists() and not overwrite:
            raise UnmaskError(f"{self._out} exists; improve it with --from {self._out.parent}, or pass --overwrite.")

    def _resumes(self, stored: Plan, plan: Plan) -> bool:
        """Whether the folder has work of this run. Another run's is refused."""
        corpus = Corpus(self._folder.text)
        if not corpus and not self._folder.checkpoint.exists():
            return False
        if "text" not in stored and self._questions.were_asked_in(corpus, self._prompts_before()):
            stored["text"] = plan["text"]
        for name, difference in _DIFFERENCES.items():
            if stored.get(name) != plan[name]:
                remedy = "finish it with its own command, or use another --out"
                raise UnmaskError(f"{self._folder.path} holds an unfinished run {difference}; {remedy}.")
        return True

    def _prompts_before(self) -> int:
        return sum(leg["prompts"] for leg in self._objective.legs)

    def _text(self) -> Corpus:
        corpus = Corpus(self._folder.text)
        is_written = self._folder.checkpoint.exists()
        self._team.meet()  # the folder is claimed, and all have seen it before any adds to it
        if not is_written:
            self._write(corpus)
            self._team.meet()
            corpus = Corpus(self._folder.text)
        if not corpus:
            raise UnmaskError("Every answer was empty or a loop; give the model other prompts, or more time.")
        return corpus

    def _write(self, corpus: Corpus) -> None:
        """Takes this process's turns at prompts that no earlier leg has used, until the time or the disk is up."""
        objective = self._objective
        budget = self._budget
        team = self._team
        first = self._prompts_before()
        room = min(_MAX_TEXT_BYTES, (shutil.disk_usage(self._folder.path).free + corpus.bytes) // 2) - corpus.bytes
        max_bytes = corpus.bytes + room // team.size
        used = corpus.prompts_used
        saved_at = time.monotonic()
        began = saved_at - corpus.seconds

        def wanted(number: int) -> bool:
            if number >= self._questions.supply or corpus.bytes > max_bytes:
                return False
            if budget.steps:  # an answer for each batch
                return number < max(_MIN_PROMPTS, budget.steps * budget.accumulate * team.size)
            return number < _MIN_PROMPTS or time.monotonic() - began < objective.writing_share * budget.seconds

        def questions() -> Iterator[Question]:
            nonlocal used
            for number in itertools.takewhile(wanted, itertools.count(used + team.rank, team.size)):
                used = number + 1
                yield self._questions.for_training(first + number, objective.answer_tokens)

        def show() -> None:
            self._display.show("Writing", time.monotonic() - began, f"{used:,} prompts")

        show()
        writer = Writer(self._runtime, objective.hidden_layers, objective.answer_tokens, self._device.type != "cpu")
        answers = writer.answers(questions())
        while shard := list(itertools.islice(answers, _ANSWERS_PER_SHARD)):
            corpus.append(shard, used, (time.monotonic() - saved_at) / team.size)
            saved_at = time.monotonic()
            show()
        if shortened := len(self._questions.shortened):
            self._display.say(f"Too long for training to read whole, and so cut: {shortened:,} of the texts")

    def _train(self, corpus: Corpus) -> tuple[Learner, Leg]:
        whole = self._budget
        budget = whole._replace(seconds=max((1 - _JUDGING_SHARE) * whole.seconds - corpus.seconds, whole.seconds / 4))
        brief = budget.steps < _BRIEF_S if budget.steps else budget.seconds < _BRIEF_S
        learner = self._objective.learner(corpus, self._device, brief)
        trainer = Trainer(learner, self._team, self._folder.checkpoint)
        recent: deque[dict[str, float]] = deque(maxlen=20)

        def report(figures: dict[str, float]) -> None:
            recent.append(figures)
            means = ", ".join(f"{name} {fmean(step[name] for step in recent):.3f}" for name in figures)
            self._display.show("Training", corpus.seconds + trainer.seconds, f"step {trainer.steps:,}, {means}")

        trainer.train(budget, report)
        return learner, {
            "prompts": corpus.prompts_used,
            "answer_tokens": corpus.answer_tokens,
            "steps": trainer.steps,
            "batches": trainer.batches,
            "writing_minutes": round(corpus.seconds / 60, 1),
            "training_minutes": round(trainer.seconds / 60, 1),
        }

    def _held_out(self) -> Iterator[list[int]]:
        began = time.monotonic()
        for index in self._questions.held_out():
            if index >= 2 and time.monotonic() - began > _JUDGING_SHARE * self._budget.seconds:
                return
            self._display.show("Judging", self._budget.seconds, f"held-out prompt {index + 1}")
            yield self._questions.encoded(index)
