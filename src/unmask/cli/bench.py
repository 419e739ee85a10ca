import asyncio
import enum
import random
from pathlib import Path
from typing import Annotated

from typer import Context, Option

from unmask.cli import measuring
from unmask.errors import UnmaskError
from unmask.progress import say

_MAX_LENGTH = 1 << 17
_MAX_INPUT_LENGTH = 1 << 20


class Workload(enum.StrEnum):
    prose = "prose"
    json = "json"
    tools = "tools"


def bench(
    command: Context,
    url: measuring.UrlOption = None,
    model: measuring.ModelOption = None,
    lengths: Annotated[
        str | None, Option(metavar="N,N", help="Of the answers, in tokens.  [default: 20,500,2000; any for --prompts]")
    ] = None,
    input_lengths: Annotated[str | None, Option(metavar="N,N", help="Pad the prompts to so many tokens.")] = None,
    concurrency: Annotated[str, Option(metavar="N,N", help="Requests sent at once.")] = "1,10",
    requests: Annotated[
        int | None, Option(min=1, help="For each row, rounded up to whole rounds.  [default: 10, or all --prompts]")
    ] = None,
    workload: Annotated[list[Workload] | None, Option(help="What the answers are; may be repeated.")] = None,
    prompts: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Your own: a task file, or a prompt a line. May be repeated.")
    ] = None,
    out: measuring.OutOption = Path("bench.json"),
    overwrite: measuring.OverwriteOption = False,
    threads: measuring.ThreadsOption = None,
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
    from unmask.measure import local, output
    from unmask.measure.bench.run import Bench, BenchPlan
    from unmask.measure.client import RequestLimits
    from unmask.measure.sample import token_counter
    from unmask.measure.task_file import read_tasks

    files = list(dict.fromkeys(prompts or []))
    output.check_destination(out, "JSON", files)
    endpoints = measuring.endpoints(command)
    workloads = [own.value for own in dict.fromkeys(workload or [])] + [file.name for file in files]
    if len(set(workloads)) < len(workloads) or any(file.name in Workload.__members__ for file in files):
        raise UnmaskError("A file of --prompts has the name of another, or of a --workload; rename it.")
    own_prompts = {file.name: read_tasks(file, scored=False) for file in files}
    plan = BenchPlan(
        workloads=workloads or ["prose"],
        lengths=_numbers("--lengths", lengths, _MAX_LENGTH),
        input_lengths=_numbers("--input-lengths", input_lengths, _MAX_INPUT_LENGTH),
        concurrency=_numbers("--concurrency", concurrency, measuring.MAX_AT_ONCE),
        requests=requests,
        tokenizer=tokenizer,
        seed=random.randrange(1 << 31) if seed is None else seed,
        limits=RequestLimits(timeout, stall, retries),
    )
    with output.reserved(out):
        if not overwrite:
            output.refuse_to_replace([out, output.csv_beside(out)])
        run = Bench(endpoints, plan, own_prompts, token_counter(tokenizer), out)
        with measuring.interruptible(f"The results so far are in {out}."), local.started(endpoints, threads):
            asyncio.run(run.run())
    run.print()
    say(f"Saved {out} and {output.csv_beside(out)}")
    for endpoint in endpoints:
        if not any(row.samples for row in run.result.rows if row.name == endpoint.name):
            raise UnmaskError(f"No answer of {endpoint.name!r} could be timed; see why above.")


def _numbers(option: str, text: str | None, limit: int) -> list[int]:
    if text is None:
        return []
    try:
        numbers = sorted({int(part) for part in text.replace(",", " ").split()})
    except ValueError:
        numbers = []
    if not numbers or numbers[0] < 1 or numbers[-1] > limit:
        raise UnmaskError(f"{option} is not a list of whole numbers from 1 to {limit}; write it like 1,10.")
    return numbers
