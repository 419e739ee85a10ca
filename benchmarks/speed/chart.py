"""The README's chart: for each workload, the fastest rival, our kernels alone, and parallel decoding."""

from collections.abc import Mapping
from html import escape

from benchmarks.speed.report import Results, best_rival

_SERIES = {"The fastest rival": "#8c959f", "unmask, one token a pass": "#8db8ec", "unmask": "#0b5cc4"}
_WIDTH, _LEFT, _LONGEST, _TOP, _BAR, _GAP = 760, 110, 540, 68, 17, 14


def draw(widths: Mapping[str, Results]) -> str:
    """An SVG. Bars start at zero and share one scale."""
    groups = {}
    for weights, results in widths.items():
        for kind, workload in results["workloads"].items():
            own = workload["tokens_per_s"]
            bars = zip(_SERIES, (best_rival(own), own.get("plain"), own["verified"]), strict=True)
            groups[f"{kind}, {weights}"] = {name: rate for name, rate in bars if rate}
    scale = _LONGEST / max(max(own.values()) for own in groups.values())
    series = {name: colour for name, colour in _SERIES.items() if any(name in own for own in groups.values())}

    shapes = [_text(16, 24, "Tokens a second over whole requests", 'font-weight="600" font-size="15"')]
    for index, (name, colour) in enumerate(series.items()):
        x = _LEFT + 215 * index
        shapes += [f'<rect x="{x}" y="40" width="12" height="12" fill="{colour}"/>', _text(x + 18, 51, name)]
    y = _TOP
    for kind, group in groups.items():
        rates = list(group.values())
        shapes.append(_text(_LEFT - 10, y + len(rates) * _BAR / 2 + 4, kind.capitalize(), 'text-anchor="end"'))
        for index, (name, rate) in enumerate(group.items()):
            colour = series[name]
            label = f"{round(rate, 1):g}" + (f" ({rate / rates[0]:.1f}x)" if index else "")
            shapes.append(f'<rect x="{_LEFT}" y="{y}" width="{rate * scale:.1f}" height="15" fill="{colour}"/>')
            shapes.append(_text(_LEFT + rate * scale + 6, y + 12, label))
            y += _BAR
        y += _GAP
    style = 'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {y}" {style}>'
    return "\n".join([opening, f'<rect width="{_WIDTH}" height="{y}" rx="6" fill="#fff"/>', *shapes, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'
