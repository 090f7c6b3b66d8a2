"""The `mxrec` command. Its status is 0 for success, 1 for a failure and 2 for wrong usage."""

from __future__ import annotations

import argparse
import json
import os
import sys
from typing import Any, Callable, Sequence

import tqdm

from mxrec import doctor
from mxrec._version import __version__
from mxrec.checkpoint.offline import exporting, reading
from mxrec.checkpoint.storage.opening import Opened, Place
from mxrec.runtime import checks


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # As under `| head`. Python flushes again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError) as error:
        print(f"mxrec: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mxrec", description="Tools for mxrec's embedding tables.")
    parser.add_argument("--version", action="version", version=f"mxrec {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)

    def command(name: str, run: Any, purpose: str, default_step: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=purpose, description=f"{name}: {purpose}.")
        added.add_argument("folder", help="the folder that was given to save, or a Saver's prefix")
        added.add_argument("--step", type=int, help=f"default: {default_step}")
        added.set_defaults(run=run)
        return added

    inspect = command("inspect", _inspect, "list a checkpoint folder's steps and tables", "all")
    inspect.add_argument("--json", action="store_true", help="print JSON")
    command("verify", _verify, "check every byte of the steps, and their chains", "all")
    export = command("export", _export, "write a table's ids and rows to a file", "the newest")
    export.add_argument("table", help="the table's name")
    export.add_argument(
        "output", help="NAME.npz, or NAME.tsv for TensorBoard's projector (and NAME.metadata.tsv)"
    )
    examine = commands.add_parser("doctor", help="check that this installation trains a table")
    examine.add_argument("--config", metavar="FILE", help="the TOML file for mxrec.init")
    examine.set_defaults(run=lambda arguments: doctor.run(arguments.config))
    return parser


def _each_step(
    arguments: argparse.Namespace, examine: Callable[[Opened], dict[str, Any]]
) -> list[dict[str, Any]]:
    """What `examine` says of each chosen step, or its `error`. They are read newest first."""
    place = Place(arguments.folder, "the folder")
    described: dict[int, dict[str, Any]] = {}
    while not described:  # A job that is saving may have removed them all for newer ones.
        chosen, _ = place.choose(arguments.step)
        for step in sorted(place.steps() if arguments.step is None else [chosen], reverse=True):
            try:
                described[step] = place.read(step, examine)
            except (ValueError, OSError) as error:
                if step in place.steps():
                    described[step] = {"step": step, "tables": [], "error": str(error)}
    for step in place.folder.abandoned_steps() & described.keys():
        described[step]["abandoned"] = True
    return [described[step] for step in sorted(described)]


def _inspect(arguments: argparse.Namespace) -> int:
    described = _each_step(arguments, reading.describe_step)
    if arguments.json:
        print(json.dumps({"steps": described}, indent=2))
    else:
        _print_steps(described)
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
            tqdm.tqdm.format_sizeof(table["bytes"], "B") if table["bytes"] else "0B",
            ("whole" if table["base_step"] is None else f"delta on {table['base_step']}")
            + (", abandoned" if "abandoned" in step else ""),
        )
        for step in steps
        for table in step["tables"]
    ]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  ".join(map("{:{}{}}".format, line, "><>><>><", widths)).rstrip())
    for step in steps:
        if step["error"]:
            print(f"step {step['step']}: {step['error']}")


def _verify(arguments: argparse.Namespace) -> int:
    verifier = reading.Verifier()

    def verify(opened: Opened) -> dict[str, Any]:
        verifier.verify(opened)
        return {"step": opened.step, "error": None}

    steps = _each_step(arguments, verify)
    for step in steps:
        print(f"step {step['step']}: {step['error'] or 'ok'}")
    return int(any(step["error"] for step in steps))


def _export(arguments: argparse.Namespace) -> int:
    write = exporting.WRITERS.get(os.path.splitext(arguments.output)[1].lower())
    if write is None:
        raise checks.refuse("the output", "a file that ends in .npz or .tsv", arguments.output)

    def export(opened: Opened) -> str:
        rows, dim = reading.stored_rows(opened, arguments.table)
        paths = write(rows, dim, arguments.output)
        return f"wrote {rows.count:,} rows of step {opened.step} to {' and '.join(paths)}"

    print(Place(arguments.folder, "the folder").read(arguments.step, export))
    return 0
