from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from unmask.cli import measuring
from unmask.errors import UnmaskError
from unmask.progress import say


def rank(
    files: Annotated[list[Path] | None, Argument(help="Results of bench and eval, and CSVs of figures.")] = None,
    published: Annotated[
        bool, Option("--published", help="Add the bundled published figures, which are all if no file is named.")
    ] = False,
    by: Annotated[
        Literal["score", "first-answer", "rate", "p95", "cost"] | None,
        Option(help="What to order by.  [default: score, or rate where there is none]"),
    ] = None,
    min_success: Annotated[
        float, Option(min=0, max=100, metavar="PERCENT", help="An endpoint that succeeds less often is not ranked.")
    ] = 90,
    out: Annotated[Path, Option(metavar="FILE", help="The page; a CSV is written beside it.")] = Path("rank.html"),
    overwrite: measuring.OverwriteOption = False,
) -> None:
    """Rank what is comparable, and list the rest with the reason."""
    from unmask.measure import output, tables
    from unmask.measure.rank import page, ranking, report, sources

    if not (min_success == 0 or 1 < min_success <= 100):
        raise UnmaskError("--min-success is a percentage; write 90 for nine requests in ten.")
    paths = list(files or [])
    if published or not paths:
        paths.append(sources.PUBLISHED)
    output.check_destination(out, "HTML", paths)
    sheet = output.csv_beside(out)
    if not overwrite:
        output.refuse_to_replace([out, sheet])
    ranked = ranking.rank(sources.read_entries(paths), by, min_success / 100)
    page.write_page(ranked, out, sheet)
    tables.write_csv(sheet, report.records(ranked))
    report.print_tables(ranked)
    say(f"Saved {out} and {sheet}")
