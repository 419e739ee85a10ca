"""One HTML file with no script and nothing to fetch."""

from importlib import resources
from pathlib import Path

import jinja2

from unmask.measure import tables
from unmask.measure.rank import charts, report
from unmask.measure.rank.ranking import Ranking
from unmask.storage import replacing


def write_page(ranking: Ranking, path: Path) -> None:
    templates = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    entries = ranking.entries
    drawn = {
        "wait": list(charts.wait_against_rate(entries)),
        "quality": list(charts.quality_against_speed(entries)),
        "finish": list(charts.time_by_length(entries)),
    }
    coloured = [entry.model for league in ranking.leagues for _, entry in league.places]
    coloured += [model for own in drawn.values() for chart in own for model in chart.series]
    page = templates.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        ranking=ranking,
        charts=drawn,
        colour={model: number for number, model in enumerate(dict.fromkeys(coloured))},
        report=report,
        tables=tables,
    )
    with replacing(path) as file:
        file.write(page.encode())
