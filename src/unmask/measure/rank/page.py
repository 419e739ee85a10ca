"""One HTML file with no script and nothing to fetch."""

from pathlib import Path
from urllib.parse import quote

import jinja2

from unmask.measure import tables
from unmask.measure.rank import charts, mistakes, report
from unmask.measure.rank.ranking import Ranking
from unmask.storage import replacing


def write_page(ranking: Ranking, path: Path, sheet: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    entries = ranking.entries
    left_out = {id(entry) for league in ranking.leagues for entry, _ in league.left_out}
    plotted = [entry for entry in entries if id(entry) not in left_out]  # a plot would show only their good side
    drawn = {
        "quality": list(charts.quality_against_time(plotted)),
        "wait": list(charts.wait_against_rate(plotted)),
        "finish": list(charts.time_by_length(plotted)),
    }
    coloured = [entry.model for league in ranking.leagues for _, entry in league.places]
    coloured += [model for own in drawn.values() for chart in own for model in chart.series]
    page = templates.get_template("page.html").render(
        ranking=ranking,
        charts=drawn,
        colour={model: number for number, model in enumerate(dict.fromkeys(coloured))},
        tasks=list(mistakes.mistakes(entries)),
        answer=mistakes.answer,
        sheet={"name": sheet.name, "link": quote(sheet.name, safe="", errors="surrogateescape")},
        report=report,
        tables=tables,
    )
    with replacing(path) as file:
        file.write(page.encode(errors="replace"))
