"""lm-evaluation-harness makes the prompts, extracts the answers and scores them. Only the requests are ours, so
that they are timed and can be resumed."""

import contextlib
import io
import itertools
import logging
import random
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import langdetect
import lm_eval
import lm_eval.tasks

from unmask.errors import UnmaskError
from unmask.measure.quality import sandbox
from unmask.measure.quality.standard import STANDARD, Standard, read_dataset
from unmask.measure.quality.task import Ask, EvalTask, ItemVerdict
from unmask.measure.sse import Json, error_message

_MAX_TOKENS = 1024  # where a task sets none; the harness's 256 would cut most models' working short


class Harness(EvalTask[str]):
    def __init__(self, name: str, file: Path | None, limit: int | None) -> None:
        self.name = name
        self._standard = STANDARD[name]
        rows = read_dataset(file, self._standard) if file else None
        remedy = f"check {file}" if file else f"check the connection, or give its rows as {name}=FILE"
        with _explained(f"load {name}", remedy):
            self._parts = _load(self._standard, rows)
            for part in self._parts:
                part.set_fewshot_seed(1234)  # the harness's default
                part.build_all_requests(
                    limit=limit,
                    apply_chat_template=True,
                    fewshot_as_multiturn=True,
                    chat_template=lambda messages, **_: messages,
                )
            if name == "ifeval":  # else its sentence splitter would be missed only after every answer was paid for
                import nltk

                nltk.data.find("tokenizers/punkt_tab")
        # MMLU-Pro's subjects take turns, so that a limit does not leave only the first.
        turns = itertools.zip_longest(*([(part, one) for one in part.instances] for part in self._parts))
        self._items = [item for turn in turns for item in turn if item]
        self.size = len(self._items)
        shots = self._parts[0].config.num_fewshot or 0
        source = f", on {file.name}" if file else ""
        self.protocol = (
            f"lm-eval {lm_eval.__version__} {self._standard.task}, {shots}-shot, {self._standard.metric}{source}"
        )

    async def play(self, item: int, ask: Ask) -> str:
        messages, settings = self._items[item][1].args
        stop = settings.get("until", [])[:4] or None  # OpenAI takes no more
        reply = await ask(messages, max_tokens=settings.get("max_gen_toks", _MAX_TOKENS), stop=stop)
        return reply.text

    def judge(self, played: Mapping[int, str]) -> dict[int, ItemVerdict]:
        for item, (_, instance) in enumerate(self._items):
            instance.resps = [played.get(item, "")]
        verdicts = {}
        langdetect.DetectorFactory.seed = 0
        with _explained(f"score {self.name}", "check its rows"):
            for part in self._parts:
                part.apply_filters()
            for item in played:
                part, instance = self._items[item]
                random.seed(0)  # some of IFEval's checks throw dice
                scores = part.process_results(instance.doc, [instance.filtered_resps[self._standard.filter]])
                verdicts[item] = ItemVerdict(float(scores[self._standard.metric]))
        return verdicts


def _load(standard: Standard, rows: list[Json] | None) -> list[Any]:
    folder = Path(lm_eval.tasks.__file__).parent / standard.folder
    manager = lm_eval.tasks.TaskManager(include_path=folder, include_defaults=False)
    spec: Json | str = standard.task
    if standard.folder == "humaneval":
        spec = _humaneval(manager.task_index[standard.task].cfg) | (_reading(rows) if rows else {})
    elif rows:
        subjects = {f"{standard.task}_{row['category'].replace(' ', '_')}" for row in rows if "category" in row}
        if unknown := subjects - set(manager.all_subtasks):
            raise ValueError(f"it has no subject {min(unknown)}")
        # Only within a group do fields override those of the task that they name.
        spec = {
            "group": "local",
            "task": [{"task": name} | _reading(rows) for name in sorted(subjects or [standard.task])],
        }
    return list(manager.load([spec])["tasks"].values())


def _reading(rows: list[Json]) -> Json:
    """A file has no examples to show, so its tasks are asked without any."""
    return {
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "num_fewshot": 0,
        **dict.fromkeys(["training_split", "fewshot_split", "fewshot_config"]),
    }


def _humaneval(original: Json) -> Json:
    """The harness's data and prompt. Its own version starts the model's reply for it, which chat APIs do not allow,
    and runs the code through a metric that it downloads."""
    return {name: original[name] for name in ("dataset_path", "test_split", "doc_to_text", "doc_to_target")} | {
        "task": "humaneval_chat",
        "output_type": "generate_until",
        "generation_kwargs": {"until": []},
        "metric_list": [{"metric": "pass@1", "aggregation": "mean", "higher_is_better": True}],
        "process_results": lambda row, answers: {"pass@1": sandbox.passes(program(row, answers[0]))},
    }


def program(row: Json, answer: str) -> str:
    """The problem's own imports and helpers, the answer's function or bare body, and the tests."""
    blocks = re.findall(r"^```[\w ]*\n(.*?)(?:^```|\Z)", answer, re.DOTALL | re.MULTILINE) or [answer]
    code = next((block for block in blocks if f"def {row['entry_point']}" in block), blocks[0])
    future = "from __future__ import annotations\n"  # allowed only at the very top
    return f"{future}{row['prompt']}\n{code.replace(future, '')}\n{row['test']}\ncheck({row['entry_point']})\n"


@contextlib.contextmanager
def _explained(action: str, remedy: str) -> Iterator[None]:
    """Silences the harness's progress bars, and turns its many failures into one sentence."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stderr(io.StringIO()), contextlib.redirect_stdout(io.StringIO()):
            yield
    except Exception as error:
        if "punkt_tab" in str(error):
            raise UnmaskError("IFEval needs NLTK's data; run python -m nltk.downloader punkt_tab.") from error
        reason = error_message(f"{type(error).__name__}: {error}".encode())
        raise UnmaskError(f"lm-evaluation-harness cannot {action} ({reason}); {remedy}.") from error
