"""What `unmask train` and `unmask convert` share: their options, and the way from those to a finished run."""

import importlib.util
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from unmask import system
from unmask.backends.choose import require_torch
from unmask.cli import options
from unmask.errors import UnmaskError
from unmask.library.locating import locate
from unmask.loading.converted import open_checkpoint
from unmask.progress import say
from unmask.training.prompts import read_conversations, read_prompts

if TYPE_CHECKING:
    from unmask.training.objective import Objective

ModelArgument = Annotated[str, Argument(help="A model on the hub, or a folder.")]
PromptsOption = Annotated[
    Path | None, Option(metavar="FILE", help="JSON Lines or text. If left out, the model writes its own.")
]
ConversationsOption = Annotated[
    Path | None, Option(metavar="FILE", help="JSON Lines of messages, whose answers replace the model's own.")
]
MinutesOption = Annotated[float, Option(help="The time budget, for writing and training together.")]
StepsOption = Annotated[int | None, Option(min=1, help="A budget in steps instead, for a run that can be repeated.")]
AccumulateOption = Annotated[int, Option(min=1, help="Batches that each process adds to a step.")]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace a result that is already there.")]

_CONTEXT = 1024  # training text is short, and a smaller cache leaves a GPU's memory to the trainer
_BASELINES = {"context_alone": "from the context alone", "untuned": "before tuning"}


class Session:
    """Checks the user's files, joins the other processes if there are any, and loads the model."""

    def __init__(self, command: Context) -> None:
        self._given = given = command.params
        if not 0 < given["minutes"] < math.inf:
            raise UnmaskError("The time budget is not a positive number; correct --minutes.")
        if given["prompts"] and given["conversations"]:
            raise UnmaskError("A run takes its text from one file; give either --prompts or --conversations.")
        require_torch("Training")
        if importlib.util.find_spec("accelerate") is None:
            raise UnmaskError("Training needs Accelerate; install it with `pip install accelerate`.")
        self._prompts = read_prompts(Path(given["prompts"])) if given["prompts"] else None
        self._turns = read_conversations(Path(given["conversations"])) if given["conversations"] else None
        architecture = open_checkpoint(locate(given["model"]).source).architecture
        if (nature := architecture.diffusion) and not (nature.autoregressive and command.info_name == "train"):
            raise UnmaskError(f"{given['model']} is a diffusion model already; name an ordinary one.")

        from unmask.training.team import Team

        self._team = team = Team(on_cpu=given["backend"] == "native" or given["device"] == "cpu")
        own: dict[str, Any] = {"denoiser": "none", "context": min(_CONTEXT, architecture.context)}
        if team.size > 1:
            own |= {
                "device": team.device,
                "threads": given["threads"] or max(1, system.default_threads() // team.size),
            }
        self.runtime = options.open_runtime(command, **own)
        if team.leads:
            say(self.runtime.describe()[0] + f", in each of {team.size} processes" * (team.size > 1))

    def run(self, objective: "Objective", out: Path, earlier: Path | None) -> dict[str, Any] | None:
        """`earlier` is the file that the run starts from, which it may replace. Only one process gets the record."""
        from unmask.training.questions import Questions
        from unmask.training.run import Run
        from unmask.training.trainer import TrainingBudget

        given = self._given
        budget = TrainingBudget(60 * given["minutes"], given["steps"], given["accumulate"])
        questions = Questions(self.runtime, self._prompts or self._turns)
        in_place = earlier is not None and earlier.resolve() == (out / objective.file_name).resolve()
        leg = Run(self.runtime, objective, questions, out, budget, self._team).complete(given["overwrite"] or in_place)
        if leg and leg["tokens_per_pass"] is None:
            print("Held-out tokens per pass are unknown: every held-out answer looped or was empty.")
        elif leg:
            baseline = "".join(f", against {leg[key]} {words}" for key, words in _BASELINES.items() if key in leg)
            print(f"Held-out tokens per pass: {leg['tokens_per_pass']}{baseline} ({leg['held_out_answers']} answers).")
        if leg:
            print(f"Saved {out / objective.file_name}.")
        return leg
