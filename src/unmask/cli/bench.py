import asyncio
import random
from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from unmask.cli import measuring, options
from unmask.errors import UnmaskError


def bench(
    command: Context,
    url: measuring.UrlOption = None,
    model: measuring.ModelOption = None,
    lengths: Annotated[str, Option(metavar="N,N", help="Of the answers, in tokens.")] = "20,500,2000",
    concurrency: Annotated[str, Option(metavar="N,N", help="Requests sent at once.")] = "1,10",
    requests: Annotated[int, Option(min=1, help="For each length and concurrency, rounded up to whole rounds.")] = 10,
    workload: Annotated[Literal["prose", "json", "tools"], Option(help="What the answers are.")] = "prose",
    out: measuring.OutOption = Path("bench.json"),
    extra: measuring.ExtraOption = None,
    key_env: measuring.KeyOption = None,
    name: measuring.NameOption = None,
    hardware: measuring.HardwareOption = None,
    price: measuring.PriceOption = None,
    tokenizer: measuring.TokenizerOption = measuring.TOKENIZER,
    seed: Annotated[int | None, Option(help="Repeats a run's prompts, which a cache may then know.")] = None,
    timeout: measuring.TimeoutOption = 600,
    stall: measuring.StallOption = 120,
    retries: measuring.RetriesOption = 2,
) -> None:
    """Measure the speed of any OpenAI-style endpoint."""
    from unmask.measure import local
    from unmask.measure.bench.run import Bench, BenchPlan
    from unmask.measure.client import RequestLimits
    from unmask.measure.sample import token_counter

    measuring.check_out(out, "JSON")
    endpoints = measuring.endpoints(command)
    sizes = _numbers("--lengths", lengths, most=1 << 17), _numbers("--concurrency", concurrency, measuring.MAX_AT_ONCE)
    seed = random.randrange(1 << 31) if seed is None else seed
    plan = BenchPlan(workload, *sizes, requests, tokenizer, seed, RequestLimits(timeout, stall, retries))
    run = Bench(endpoints, plan, token_counter(tokenizer), out, options.say)
    with measuring.interruptible(f"The results so far are in {out}."), local.started(endpoints):
        asyncio.run(run.run())
    run.print()
    options.say(f"Saved {out} and {out.with_suffix('.csv')}")
    for endpoint in endpoints:
        if not any(row.samples for row in run.result.rows if row.name == endpoint.name):
            raise UnmaskError(f"No answer of {endpoint.name!r} could be timed; see why above.")


def _numbers(option: str, text: str, most: int) -> list[int]:
    try:
        numbers = sorted({int(part) for part in text.replace(",", " ").split()})
    except ValueError:
        numbers = []
    if not numbers or numbers[0] < 1 or numbers[-1] > most:
        raise UnmaskError(f"{option} is not a list of whole numbers from 1 to {most}; write it like 1,10.")
    return numbers
