"""The list of a folder's steps, `mxrec verify` and `mxrec export`. Each gives its exit status."""

from __future__ import annotations

import argparse
import json
import os
from typing import Any, Callable

from mxrec.commands import terminal
from mxrec.config import checks
from mxrec.format import erasure
from mxrec.format.offline import exporting, reading
from mxrec.format.opening import Opened, Place
from mxrec.io import paths


def each_step(
    place: Place, only: int | None, examine: Callable[[Opened], dict[str, Any]]
) -> list[dict[str, Any]]:
    """What `examine` says of each chosen step, or its `error`. They are read newest first."""
    described: dict[int, dict[str, Any]] = {}
    while not described:  # A job that is saving may have removed them all for newer ones.
        chosen, _ = place.choose(only)
        for step in sorted(place.steps() if only is None else [chosen], reverse=True):
            try:
                described[step] = place.read(step, examine)
            except (ValueError, OSError) as error:
                if step in place.steps():
                    described[step] = {"step": step, "tables": [], "error": str(error)}
    for step in place.folder.abandoned_steps() & described.keys():
        described[step]["abandoned"] = True
    return [described[step] for step in sorted(described)]


def list_steps(arguments: argparse.Namespace) -> int:
    place = Place(arguments.folder, "the folder")
    described = each_step(place, arguments.step, reading.describe_step)
    if arguments.json:
        print(json.dumps({"steps": described}, indent=2))
    else:
        _print_steps(described)
    if place.folder.fs.exists(os.path.join(place.folder.path, erasure.MARK)):
        terminal.note("an erase has not ended here; if it was killed, run it again")
    return int(any(step["error"] for step in described))


def _print_steps(steps: list[dict[str, Any]]) -> None:
    lines = [("step", "table", "rows", "dim", "optimizer", "shards", "bytes", "kind")]
    lines += [
        (
            str(step["step"]),
            table["name"],
            f"{table['rows']:,}",
            str(table["dim"]),
            table["optimizer"] or "-",
            str(table["shards"]),
            terminal.size(table["bytes"]),
            ("whole" if table["base_step"] is None else f"delta on {table['base_step']}")
            + (", abandoned" if "abandoned" in step else ""),
        )
        for step in steps
        for table in step["tables"]
    ]
    terminal.print_table(lines, "><>><>><")
    for step in steps:
        if "attachments" in step:
            attached = (f"{n} ({terminal.size(size)})" for n, size in step["attachments"].items())
            print(f"step {step['step']} also has {', '.join(attached)}")
        if step["error"]:
            print(checks.printable(f"step {step['step']}: {step['error']}"))


def verify(arguments: argparse.Namespace) -> int:
    verifier = reading.Verifier()

    def examine(opened: Opened) -> dict[str, Any]:
        verifier.verify(opened)
        return {"step": opened.step, "error": None}

    steps = each_step(Place(arguments.folder, "the folder"), arguments.step, examine)
    for step in steps:
        print(checks.printable(f"step {step['step']}: {step['error'] or 'ok'}"))
    return int(any(step["error"] for step in steps))


def export(arguments: argparse.Namespace) -> int:
    output = paths.check("the output", arguments.output)
    write = exporting.WRITERS.get(os.path.splitext(output)[1].lower())
    if write is None:
        raise checks.refuse("the output", "a file that ends in .npz or .tsv", output)

    def write_rows(opened: Opened) -> str:
        rows, dim = reading.stored_rows(opened, arguments.table)
        written = write(rows, dim, output)
        return f"wrote {rows.count:,} rows of step {opened.step} to {' and '.join(written)}"

    print(checks.printable(Place(arguments.folder, "the folder").read(arguments.step, write_rows)))
    return 0
