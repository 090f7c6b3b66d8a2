"""`mxrec inspect`: the list of a folder's steps, or the inside of one table."""

from __future__ import annotations

import argparse
import itertools
import json
from typing import Any, Iterator, NamedTuple

from mxrec.commands import ids as id_text
from mxrec.commands import steps, terminal
from mxrec.config import checks
from mxrec.config.table_spec import MOST_ROWS
from mxrec.format.manifest import KERAS_DENSE_TABLE
from mxrec.format.offline import exporting, statistics
from mxrec.format.offline.searching import History
from mxrec.format.opening import Opened, Place
from mxrec.io import paths, progress


class Section(NamedTuple):
    """A table of text, for the terminal and for the page. Its first line has the headings."""

    title: str
    lines: list[list[str]]
    alignments: str


def inspect(arguments: argparse.Namespace) -> int:
    asked = list(itertools.chain(*arguments.id))
    if not (arguments.table or asked or arguments.html) and arguments.top is None:
        return steps.list_steps(arguments)
    if arguments.top is not None:
        checks.integer("--top", arguments.top, 0, MOST_ROWS)
    if arguments.html:
        from mxrec.commands import page  # Before the long work, as it may lack its library.

        output = paths.check("--html", arguments.html)
    keys = id_text.of_arguments(asked, arguments.strings)
    place = Place(arguments.folder, "the folder")

    def describe(opened: Opened) -> dict[str, Any]:
        name = arguments.table or _only_table(opened)
        return statistics.describe_table(opened, name, arguments.top)

    report = place.read(arguments.step, describe)
    report["steps"], histories = _over_the_steps(place, report["table"], keys)
    if asked:
        report["ids"] = [
            {"id": str(key), **({"text": text} if arguments.strings else {}), "steps": history}
            for key, text, history in zip(keys, asked, histories)
        ]
    if arguments.html:
        text = page.render(report, place.path, headline(report), list(sections(report)))
        with exporting.replacing(output) as file:
            file.write(text.encode("utf-8", "backslashreplace"))
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    errors = [step for step in report["steps"] if step.get("error")]
    for step in errors:
        terminal.note(f"step {step['step']}: {step['error']}")
    return int(bool(errors))


def _only_table(opened: Opened) -> str:
    names = [name for name in opened.manifest.tables if name != KERAS_DENSE_TABLE]
    if len(names) != 1:
        known = ", ".join(f'"{name}"' for name in names) or "no table"
        raise ValueError(f"{opened.folder.describe(opened.step)} has {known}; pass --table")
    return names[0]


def _over_the_steps(
    place: Place, name: str, keys: list[int]
) -> tuple[list[dict[str, Any]], list[list[dict[str, Any]]]]:
    """The totals of each step that has the table, and for each id, what those steps hold of it."""
    history = History(name, keys)
    with progress.bar("reading the steps", len(place.steps()), unit=" steps") as advance:

        def examine(opened: Opened) -> dict[str, Any]:
            advance(1)
            if name not in opened.manifest.tables:
                return {"step": opened.step}
            totals = statistics.totals(opened.manifest.tables[name])
            return {"step": opened.step, **totals, "ids": history.at(opened) if keys else {}}

        found = [
            step
            for step in steps.each_step(place, None, examine)
            if len(step.keys() - {"abandoned"}) > 1
        ]
    histories: list[list[dict[str, Any]]] = [[] for _ in keys]
    for step in found:
        step.pop("tables", None)
        told = step.pop("ids", {})
        label = {key: value for key, value in step.items() if key in ("step", "abandoned")}
        for key, entries in zip(keys, histories) if told else ():
            entries.append({**label, **told[key]})
    return found, histories


def headline(report: dict[str, Any]) -> list[str]:
    """The table in a few sentences."""
    rows = terminal.counted(report["rows"], "row")
    if report["capacity"]:
        rows += f" of {report['capacity']:,} ({terminal.share(report['fullness'])} full)"
    trained = f"{report['optimizer']} after {terminal.counted(report['updates'], 'update')}"
    lines = [
        f"{rows}, dimension {report['dim']}, {report['dtype']}, "
        + (trained if report["optimizer"] else "no optimizer state")
    ]
    if report["candidates"] or (report["min_used_times"] or 0) > 1:
        needed = report["min_used_times"]
        lines.append(
            terminal.counted(report["candidates"], "admission candidate")
            + (f"; an id gets a row at {needed:,} uses (min_used_times)" if needed else "")
        )
    if report["max_cold_secs"]:
        lines.append(f"a row goes after {terminal.span(report['max_cold_secs'])} (max_cold_secs)")
    if report["undated_rows"]:
        lines.append(
            f"{terminal.counted(report['undated_rows'], 'pretrained row')} with no age yet"
        )
    if report["nonfinite_rows"]:
        lines.append(f"{terminal.counted(report['nonfinite_rows'], 'row')} with NaN or infinity")
    return lines


def sections(report: dict[str, Any]) -> Iterator[Section]:
    keys = ["min", *(f"p{percent}" for percent in statistics.PERCENTILES), "max", "mean"]
    spreads = [
        [label, *(show(report[name][key]) for key in keys)]
        for label, name, show in (
            ("count", "counts", terminal.number),
            ("age", "ages", terminal.span),
            ("norm", "norms", terminal.number),
        )
        if report[name]
    ]
    if spreads:
        headings = ["", "min", *(f"{p}%" for p in statistics.PERCENTILES), "max", "mean"]
        yield Section("Percentiles of the rows", [headings, *spreads], "<" + ">" * len(keys))
    shards = [
        [str(number), f"{shard['rows']:,}", terminal.share(shard["fullness"])]
        for number, shard in enumerate(report["shards"])
    ]
    yield Section("Shards", [["shard", "rows", "full"], *shards], ">>>")
    if report["stats"]:
        lines = [list(report["stats"]), [f"{count:,}" for count in report["stats"].values()]]
        yield Section("Statistics since the table was made", lines, ">" * len(lines[0]))
    if report.get("top"):
        top = [[r["id"], f"{r['count']:,}", terminal.moment(r["last_used"])] for r in report["top"]]
        yield Section("Most used ids", [["id", "count", "last used"], *top], ">><")
    for asked in report.get("ids", ()):
        lines = [["step", "status", "count", "last used"], *_runs(asked["steps"])]
        text = f' ("{asked["text"]}")' if "text" in asked else ""
        yield Section(f"Id {asked['id']}{text}", lines, "<<><")


def _runs(entries: list[dict[str, Any]]) -> Iterator[list[str]]:
    """A line for each run of steps that say the same."""
    for (status, count, time, is_abandoned), run in itertools.groupby(
        entries, lambda e: (e["status"], e["count"], e["last_used"], "abandoned" in e)
    ):
        first, *rest = (entry["step"] for entry in run)
        label = f"{first}{f' to {rest[-1]}' if rest else ''}{' (abandoned)' * is_abandoned}"
        yield [label, status, f"{count:,}", terminal.moment(time)]


def _print(report: dict[str, Any]) -> None:
    terminal.say(f'table "{report["table"]}" at step {report["step"]}')
    for line in headline(report):
        terminal.say(line)
    for section in sections(report):
        terminal.say()
        terminal.say(section.title)
        terminal.print_table(section.lines, section.alignments)
