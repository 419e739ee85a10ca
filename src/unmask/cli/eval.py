from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from unmask.cli import measuring
from unmask.errors import UnmaskError
from unmask.progress import say

_TASKS = (
    "A file of your own tasks; gsm8k, ifeval, humaneval, mmlu-pro or aime, each also as NAME=FILE; suite, or its "
    "story, wifi, returns, tetris, desktop and galaxy; chess; chess-legal.  [default: suite]"
)


def eval(
    command: Context,
    tasks: Annotated[list[str] | None, Argument(help=_TASKS)] = None,
    url: measuring.UrlOption = None,
    model: measuring.ModelOption = None,
    limit: Annotated[int | None, Option(min=1, help="Only each task's first items.")] = None,
    concurrency: Annotated[int, Option(min=1, max=measuring.MAX_AT_ONCE, help="Items played at once.")] = 4,
    max_tokens: Annotated[int | None, Option(min=1, help="For an answer and its reasoning; else the task's.")] = None,
    run_code: Annotated[bool, Option("--run-code", help="Allow running code that the model writes.")] = False,
    out: measuring.OutOption = Path("eval.json"),
    overwrite: measuring.OverwriteOption = False,
    threads: measuring.ThreadsOption = None,
    extra: measuring.ExtraOption = None,
    key_env: measuring.KeyOption = None,
    name: measuring.NameOption = None,
    hardware: measuring.HardwareOption = None,
    price: measuring.PriceOption = None,
    tokenizer: measuring.TokenizerOption = measuring.TOKENIZER,
    timeout: measuring.TimeoutOption = 600,
    stall: measuring.StallOption = 120,
    retries: measuring.RetriesOption = 2,
) -> None:
    """Score the answers of any OpenAI-style endpoint. Run it again to resume."""
    from unmask.measure import local, output
    from unmask.measure.client import RequestLimits
    from unmask.measure.quality.catalogue import files_in, open_tasks
    from unmask.measure.quality.run import Evaluation
    from unmask.measure.quality.sitting import EvalPlan
    from unmask.measure.sample import token_counter

    specs = tasks or ["suite"]
    output.check_destination(out, "JSON", files_in(specs))
    endpoints = measuring.endpoints(command)
    plan = EvalPlan(limit, concurrency, max_tokens, tokenizer, RequestLimits(timeout, stall, retries))
    opened = open_tasks(specs, limit, run_code)
    with output.reserved(out):
        run = Evaluation(endpoints, plan, out, overwrite)
        count = token_counter(tokenizer)
        with measuring.interruptible("Run the same command again to resume."), local.started(endpoints, threads):
            run.run(opened, count)
    run.print()
    say(f"Saved {out} and {output.csv_beside(out)}")
    if not run.result.complete:
        raise UnmaskError("Failed requests left some items unscored; run the same command again to retry those.")
