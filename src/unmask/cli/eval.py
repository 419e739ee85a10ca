from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from unmask.cli import measuring, options
from unmask.errors import UnmaskError

_TASKS = (
    "gsm8k, ifeval, humaneval, mmlu-pro or aime, each also as NAME=FILE; suite, or its story, wifi, returns, tetris, "
    "desktop and galaxy; chess; chess-legal.  [default: suite]"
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
    from unmask.measure import local
    from unmask.measure.client import RequestLimits
    from unmask.measure.quality.catalogue import open_tasks
    from unmask.measure.quality.run import EvalPlan, Evaluation
    from unmask.measure.sample import token_counter

    measuring.check_out(out, "JSON")
    endpoints = measuring.endpoints(command)
    plan = EvalPlan(limit, concurrency, max_tokens, tokenizer, RequestLimits(timeout, stall, retries))
    opened = open_tasks(tasks or ["suite"], limit, run_code, options.say)
    run = Evaluation(endpoints, plan, token_counter(tokenizer), out, options.say)
    with measuring.interruptible("Run the same command again to resume."), local.started(endpoints):
        run.run(opened)
    run.print()
    options.say(f"Saved {out} and {out.with_suffix('.csv')}")
    if not run.result.complete:
        raise UnmaskError("Failed requests left some items unscored; run the same command again to retry those.")
