from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from unmask.cli import measuring, options
from unmask.errors import UnmaskError


def rank(
    files: Annotated[list[Path] | None, Argument(help="Results of bench and eval, and CSVs of figures.")] = None,
    published: Annotated[
        bool, Option("--published", help="Add the bundled published figures, which are all if no file is named.")
    ] = False,
    out: Annotated[Path, Option(metavar="FILE", help="The page; a CSV is written beside it.")] = Path("rank.html"),
) -> None:
    """Rank what is comparable, and list the rest with the reason."""
    from unmask.measure import tables
    from unmask.measure.rank import page, ranking, report, sources

    measuring.check_out(out, "HTML")
    paths, sheet = [*(files or []), *([sources.PUBLISHED] if published or not files else [])], out.with_suffix(".csv")
    ranked = ranking.rank(sources.read_entries(paths))
    if lost := [path for path in paths for own in (out, sheet) if own.exists() and own.samefile(path)]:
        raise UnmaskError(f"The ranking would be written over {lost[0]}; choose another --out.")
    page.write_page(ranked, out)
    tables.write_csv(sheet, report.records(ranked))
    report.print_tables(ranked)
    options.say(f"Saved {out} and {sheet}")
