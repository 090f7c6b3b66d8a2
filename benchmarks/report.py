"""Rewrites the figures and the chart of docs/benchmarks.md from the benchmark's results."""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any, Container

from benchmarks.figures import Figure, interval, table

FORMAT = 1
DEFAULT_RESULTS = Path("build/benchmarks/results.json")
START, END = "<!-- results: written by benchmarks.report -->", "<!-- end of results -->"
HEADLINES = (
    "reference",
    "whole-model",
    "release",
    "small-tables",
    "large",
    "threads",
    "many-cores",
    "ranks",
    "memory",
    "checkpoint",
    "growth",
    "parameter-servers",
    "top-k",
    "live-start",
    "commands",
)


def setting(results: dict[str, Any]) -> str:
    machine, copy = results["machine"], [s / 1e9 for s in results["copy_bytes_per_second"]]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return (
        f"Measured on {results['date']}: {machine['processor']}, {machine['cores']} cores, "
        f"{machine['memory_bytes'] / 2**30:.0f} GiB. A copy reads and writes "
        f"{statistics.median(copy):.1f} GB/s ({min(copy):.1f} to {max(copy):.1f}).\n{versions}."
    )


def losses(results: dict[str, Any]) -> str:
    """Missed targets, lost races and workloads that failed."""
    lost = [f for f in _all_figures(results) if f.missed or (f.rival and f.median < 1)]
    failed = [name for name, workload in results["workloads"].items() if workload["error"]]
    text = "Missed targets, and cases in which a peer is faster:\n\n" + table(lost)
    if not lost:
        text = "No figure misses its target or shows a peer to be faster."
    return text + (f"\n\nThese workloads failed: {', '.join(failed)}." if failed else "")


def markdown(results: dict[str, Any], chart: str) -> str:
    """The chart, the headline figures and every miss. All others are in the JSON alone."""
    parts = [setting(results)]
    earlier = [f"`{name}`" for name, each in results["workloads"].items() if "setting" in each]
    if earlier:
        parts.append(
            f"A dagger marks the workloads of another run, whose setting the JSON gives: "
            f"{', '.join(earlier)}."
        )
    headlines = _all_figures(results, HEADLINES)
    met = [figure for figure in headlines if figure.has_target or figure.rival]
    parts += [f"![mxrec's speed over each peer's]({chart})", "### Where mxrec falls short"]
    parts += [losses(results), "### Other headline figures"]
    parts.append(table([figure for figure in met if not figure.missed]))
    return "\n\n".join(parts)


def draw(results: dict[str, Any], path: Path) -> None:
    import matplotlib.figure

    races = [figure for figure in _all_figures(results) if figure.rival][::-1]
    canvas = matplotlib.figure.Figure(figsize=(9, 1.2 + 0.25 * len(races)), layout="constrained")
    axes, colors = canvas.subplots(), {}
    for row, race in enumerate(races):
        color = colors.setdefault(race.rival.split(",")[0], f"C{len(colors)}")
        low, high = interval(race.values)
        axes.barh(row, race.median, xerr=[[race.median - low], [high - race.median]], color=color)
        axes.annotate(f"  {race.median:.1f}×", (high, row), va="center", fontsize=8)
    axes.set_yticks(range(len(races)), [f"{r.case}: {r.rival}" for r in races], fontsize=8)
    axes.axvline(1, color="gray", linestyle=":")
    axes.set_xlabel("mxrec's speed over the peer's (median and its 95% interval)")
    axes.margins(x=0.08, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "mxrec"}):
        canvas.savefig(path, metadata={"Date": None, "Creator": None})


def merge(paths: list[Path]) -> dict[str, Any]:
    """The last file, with any workloads that only earlier ones have, each with its own setting."""
    runs = [json.loads(path.read_text()) for path in paths]
    workloads = {}
    for path, run in zip(paths, runs):
        if run.get("format") != FORMAT:
            raise ValueError(f"{path} has format {run.get('format')}, and this reads {FORMAT}")
        if run["toy"] != runs[0]["toy"]:
            raise ValueError(f"{path} is of another size than {paths[0]}")
        for name, workload in run["workloads"].items():
            workloads[name] = workload if run is runs[-1] else {"setting": setting(run), **workload}
    return {**runs[-1], "workloads": workloads}


def rewrite(page: Path, results: dict[str, Any]) -> None:
    """Replaces the marked part of the page, and puts the chart and the raw results beside it."""
    before, _, rest = page.read_text(encoding="utf-8").partition(START)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} needs the lines {START} and {END}")
    chart = page.with_suffix(".svg")
    draw(results, chart)
    page.with_suffix(".json").write_text(json.dumps(results) + "\n")
    text = f"{before}{START}\n\n{markdown(results, chart.name)}\n\n{END}{after}"
    page.write_text(text, encoding="utf-8")


def _all_figures(results: dict[str, Any], only: Container[str] | None = None) -> list[Figure]:
    return [
        Figure(**{**fields, "case": f"{name}{'†' * ('setting' in workload)}, {fields['case']}"})
        for name, workload in results["workloads"].items()
        if only is None or name in only
        for fields in workload["figures"]
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument(
        "results",
        nargs="*",
        type=Path,
        default=[DEFAULT_RESULTS],
        help=f"a later file's workloads replace an earlier one's (default: {DEFAULT_RESULTS})",
    )
    parser.add_argument("--page", type=Path, default=Path("docs/benchmarks.md"))
    options = parser.parse_args()
    try:
        results = merge(options.results)
        if results["toy"]:
            raise ValueError("these results come from --toy, whose figures mean nothing")
        rewrite(options.page, results)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
