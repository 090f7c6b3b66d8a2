"""The page of `mxrec inspect --html`: one file with no script, whose charts are inline SVG.

Text that a user has chosen stays out of the charts, and is escaped wherever it is written.
"""

from __future__ import annotations

import html
import io
import re
from typing import Any, Callable, Iterator, Sequence

from mxrec.commands import terminal
from mxrec.config import checks

try:
    import matplotlib
    from matplotlib import ticker
    from matplotlib.figure import Figure
except ModuleNotFoundError:
    raise ValueError("--html needs Matplotlib; run `pip install matplotlib`") from None

_BLUE, _TEAL, _ORANGE, _GREY = "#3461c1", "#1b9487", "#dd7a2b", "#667085"
_COLOURS = (_BLUE, _ORANGE, _TEAL)
_MOST_MARKED = 40
_MOST_LABELS = 9
_SETTINGS: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "mxrec",
    "font.size": 9,
    "text.color": _GREY,
    "axes.labelcolor": _GREY,
    "axes.edgecolor": "#c9cfda",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": "#e8ebf0",
    "xtick.color": _GREY,
    "ytick.color": _GREY,
    "ytick.major.size": 0,
    "legend.frameon": False,
}
_STYLE = """
body { margin: 0; background: #f4f6f9; color: #1c2434; font: 15px/1.45 system-ui, sans-serif }
main { max-width: 1180px; margin: auto; padding: 28px 20px 48px }
h1 { margin: 0; font-size: 28px } h2 { margin: 30px 0 12px; font-size: 18px }
h3 { margin: 0 0 2px; font-size: 15px } h1, h3, p { overflow-wrap: anywhere }
p { margin: 2px 0; color: #667085 } section p { font-size: 13px }
.grid { display: grid; gap: 14px; grid-template-columns: repeat(auto-fill, minmax(320px, 1fr)) }
.tiles { margin-top: 18px; grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)) }
.tables { display: flex; flex-wrap: wrap; gap: 14px }
.tables section { flex: 1 1 auto; overflow-x: auto }
section { background: #fff; border: 1px solid #e3e7ee; border-radius: 10px; padding: 14px 16px }
.tiles b { display: block; font-size: 26px; font-weight: 600 }
.bar { height: 6px; margin-top: 6px; border-radius: 3px; background: #e8ebf0; overflow: hidden }
.bar div { height: 100%; background: #3461c1 }
svg { display: block; width: 100%; height: auto; margin-top: 6px }
table { width: 100%; border-collapse: collapse; font-size: 14px }
td { font-variant-numeric: tabular-nums }
th { color: #667085; font-weight: 500 } td { border-top: 1px solid #eef0f4 }
th, td { padding: 5px 8px; text-align: left; white-space: nowrap } .right { text-align: right }
"""


def _text(text: Any) -> str:
    return html.escape(checks.printable(str(text)))


def _short(value: float, _: Any = None) -> str:
    unit, size = next((u for u in (("G", 1e9), ("M", 1e6), ("k", 1e3)) if value >= u[1]), ("", 1))
    return f"{terminal.number(value / size)}{unit}"


def _chart(title: str, caption: str, draw: Callable[[Any], None]) -> str:
    with matplotlib.rc_context({**matplotlib.rcParamsDefault, **_SETTINGS}):
        figure = Figure(figsize=(4.3, 2.7), constrained_layout=True)
        axes = figure.subplots()
        axes.yaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_formatter(ticker.FuncFormatter(_short))
        draw(axes)
        file = io.StringIO()
        figure.savefig(file, format="svg", transparent=True)
    drawing = re.sub(r"(?s)<metadata>.*?</metadata>", "", file.getvalue().partition("<svg")[2])
    heading = f"<h3>{_text(title)}</h3><p>{_text(caption)}</p>"
    return f'<section>{heading}<svg role="img" aria-label="{_text(title)}"{drawing}</section>'


def _histogram(spread: dict[str, Any], show: Callable[[float], str], colour: str) -> Any:
    """Bars of one width, with the value at which each begins below its left edge."""
    bars = spread["histogram"]

    def draw(axes: Any) -> None:
        heights = [bar["rows"] for bar in bars]
        axes.bar([n + 0.5 for n in range(len(bars))], heights, 0.9, color=colour)
        edges = [*(bar["from"] for bar in bars), bars[-1]["to"]]
        labels = [(n, show(edge)) for n, edge in enumerate(edges) if edge is not None]
        most = _MOST_LABELS if max(len(label) for _, label in labels) < 5 else _MOST_LABELS - 2
        places, texts = zip(*labels[:: -(-len(labels) // most)])
        axes.set_xticks(places)
        axes.set_xticklabels(texts)

    return draw


def _lines(series: Sequence[tuple[str, list[tuple[int, float]]]], is_share: bool = False) -> Any:
    def draw(axes: Any) -> None:
        for (label, points), colour in zip(series, _COLOURS):
            style = {"marker": "o" if len(points) <= _MOST_MARKED else "", "color": colour}
            if label == "capacity":
                style = {"linestyle": "--", "color": _GREY}
            axes.plot(*zip(*points), label=label, markersize=3.5, clip_on=False, **style)
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True))
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        highest = max(value for _, points in series for _, value in points)
        axes.set_ylim(0, 1 if is_share else max(1.08 * highest, 1))
        if is_share:
            axes.yaxis.set_major_locator(ticker.MultipleLocator(0.25))
            axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        columns = 2 if all(len(label) < 16 for label, _ in series) else 1
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1.02), ncol=columns, borderaxespad=0)

    return draw


def _spreads(report: dict[str, Any]) -> Iterator[str]:
    for name, caption, show, colour in (
        ("counts", "Rows by how often training has read them", _power, _BLUE),
        ("ages", "Rows by the time since training last read them", terminal.span, _TEAL),
        ("norms", "Rows by their length", terminal.number, _ORANGE),
    ):
        if report[name]:
            yield _chart(name.capitalize(), caption, _histogram(report[name], show, colour))


def _power(count: float) -> str:
    return f"{count:.0f}" if count < 10_000 else _short(float(f"{count:.2g}"))


def _course(report: dict[str, Any]) -> Iterator[str]:
    steps = [step for step in report["steps"] if "rows" in step and "abandoned" not in step]
    if len(steps) < 2:
        return
    sizes = [
        (key, [(step["step"], step[key]) for step in steps if step[key] is not None])
        for key in ("rows", "capacity")
    ]
    yield _chart("Rows", "At each stored step", _lines([each for each in sizes if each[1]]))
    rises = [
        (
            late["step"],
            {key: late["stats"][key] - early["stats"].get(key, 0) for key in late["stats"]},
        )
        for early, late in zip(steps, steps[1:])
    ]
    # A table that was started anew counts from 0 again.
    rises = [(step, rise) for step, rise in rises if min(rise.values(), default=-1) >= 0]
    hits = [(step, rise["hits"] / rise["lookups"]) for step, rise in rises if rise.get("lookups")]
    if hits:
        caption = "Since the step before"
        yield _chart(
            "Hit rate",
            caption,
            _lines([("training lookups that found a row", hits)], is_share=True),
        )
        turnover = [
            (k, [(s, rise.get(k, 0)) for s, rise in rises]) for k in ("admitted", "evicted")
        ]
        yield _chart("Turnover", "Rows, since the step before", _lines(turnover))
    counts = [
        (
            f"id {each['id']}",
            [(s["step"], s["count"]) for s in each["steps"] if "abandoned" not in s],
        )
        for each in report.get("ids", ())
    ]
    counts = [(label, points) for label, points in counts if points]
    for start in range(0, len(counts), len(_COLOURS)):
        some = _lines(counts[start : start + len(_COLOURS)])
        yield _chart("Counts of the chosen ids", "At each stored step", some)


def _tiles(report: dict[str, Any]) -> Iterator[str]:
    stats, full = report["stats"], report["fullness"]
    tiles = [("rows", f"{report['rows']:,}", None)]
    if full is not None:
        tiles.append((f"full, of {report['capacity']:,}", terminal.share(full), full))
    if stats.get("lookups"):
        rate = stats.get("hits", 0) / stats["lookups"]
        tiles.append(("of training lookups hit", terminal.share(rate), rate))
    tiles.append(("admission candidates", f"{report['candidates']:,}", None))
    if report["ages"]:
        tiles.append(("median age", terminal.span(report["ages"]["p50"]), None))
    for label, value, part in tiles:
        bar = "" if part is None else f'<div class="bar"><div style="width:{part:.1%}"></div></div>'
        yield f"<section><b>{_text(value)}</b><p>{_text(label)}</p>{bar}</section>"


def _table(title: str, lines: Sequence[Sequence[str]], alignments: str) -> str:
    sides = [' class="right"' if side == ">" else "" for side in alignments]
    rows = (
        "".join(f"<{tag}{side}>{_text(cell)}</{tag}>" for cell, side in zip(line, sides))
        for tag, line in zip(["th", *["td"] * len(lines)], lines)
    )
    body = "".join(f"<tr>{row}</tr>\n" for row in rows)
    return f"<section><h3>{_text(title)}</h3><table>\n{body}</table></section>"


def render(report: dict[str, Any], folder: str, headline: list[str], tables: list[Any]) -> str:
    """`headline` and `tables` are the text that the terminal gets."""
    name = _text(report["table"])
    parts = [
        f"<h1>{name}</h1>",
        f"<p>Step {report['step']} of {_text(folder)}</p>",
        *(f"<p>{_text(line[0].upper() + line[1:])}.</p>" for line in headline),
        f'<div class="grid tiles">{"".join(_tiles(report))}</div>',
    ]
    for title, kind, cards in (
        ("The rows at this step", "grid", "\n".join(_spreads(report))),
        ("Over the steps", "grid", "\n".join(_course(report))),
        ("In numbers", "tables", "\n".join(_table(*table) for table in tables)),
    ):
        parts += [f'<h2>{title}</h2><div class="{kind}">\n{cards}</div>'] * bool(cards)
    body = "\n".join(parts)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name} at step {report["step"]}</title>
<style>{_STYLE}</style></head>
<body><main>
{body}
</main></body></html>
"""
