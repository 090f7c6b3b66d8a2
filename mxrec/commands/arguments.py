"""The arguments of these commands, and which function runs each. It imports not even NumPy."""

from __future__ import annotations

import argparse
import importlib
from typing import Any

# The module whose function of the command's name runs it, and gives the exit status.
_MODULES = {
    "inspect": "inspecting",
    "verify": "steps",
    "export": "steps",
    "erase": "erasing",
    "convert": "converting",
    "plan": "planning",
}
# The floats of state in a row: so many for each of its numbers, and so many more.
OPTIMIZERS = {
    "sgd": (0, 0),
    "row-wise-adagrad": (0, 1),
    "momentum": (1, 0),
    "adagrad": (1, 0),
    **dict.fromkeys(("adam", "adamw", "ftrl", "rmsprop", "adadelta"), (2, 0)),
}
_FOLDER = "the folder that was given to save, or a Saver's prefix"
_STRINGS = "the ids are strings, which are hashed as layers hash them"


def run(arguments: argparse.Namespace) -> int:
    module = importlib.import_module(f"mxrec.commands.{_MODULES[arguments.command]}")
    return getattr(module, arguments.command)(arguments)


def add_commands(commands: Any) -> None:
    def command(name: str, purpose: str) -> Any:
        parser = commands.add_parser(name, help=purpose, description=f"{name}: {purpose}.")
        return parser.add_argument

    add = command("inspect", "list a folder's steps and tables, or look inside one table")
    add("folder", help=_FOLDER)
    add("--step", type=int, help="default: all, or the latest when looking inside a table")
    add("--table", metavar="T", help="show its fullness, shards, counts, ages and norms")
    add("--id", nargs="+", action="append", default=[], help="show these ids in every step")
    add("--top", type=int, metavar="K", help="show the K most used ids")
    add("--strings", action="store_true", help=_STRINGS)
    add("--json", action="store_true", help="print JSON")
    add("--html", metavar="FILE", help="also draw the table, as one page that needs no network")

    add = command("verify", "check every byte of the steps, and their chains")
    add("folder", help=_FOLDER)
    add("--step", type=int, help="default: all")

    add = command("export", "write a table's ids and rows to a file")
    add("folder", help=_FOLDER)
    add("table", help="the table's name")
    add("output", help="NAME.npz, or NAME.tsv for TensorBoard's projector (and NAME.metadata.tsv)")
    add("--step", type=int, help="default: the latest")

    add = command("erase", "remove ids from every step and export, so that no byte of them stays")
    add("folder", help="the folder that was given to save")
    add("--table", required=True, action="append", metavar="T", help="may be repeated")
    add("--ids", required=True, metavar="FILE", help="a text file with one id to a line")
    add("--column", metavar="NAME", help="the file is a table, and has the ids in this column")
    add("--strings", action="store_true", help=_STRINGS)
    add(
        "--export",
        nargs="+",
        action="append",
        default=[],
        metavar="DIR",
        help="exports, or folders of exports, that lie outside the folder",
    )
    add(
        "--timeout-secs",
        type=float,
        default=300.0,
        metavar="S",
        help="the longest wait for a save or an export that is under way (default: 300)",
    )
    add("--force", action="store_true", help="take unfinished saves and exports for killed ones")

    add = command("convert", "write a new checkpoint with fewer rows or another width")
    add("source", help=_FOLDER)
    add("folder", help="the checkpoint folder to write, which must have no step yet")
    add("--step", type=int, help="the step to read (default: the latest)")
    add(
        "--table",
        action="append",
        default=[],
        metavar="T",
        help="a table to change, while the others are copied; may be repeated (default: all)",
    )
    add("--keep-top", type=int, metavar="N", help="keep the N most used rows")
    add("--min-count", type=int, metavar="K", help="keep the rows that were used K times or more")
    add("--dim", type=int, metavar="D", help="the new width of the rows")

    add = command("plan", "choose the tables' sizes and thresholds from a sample of ids")
    add("file", help="CSV, Parquet or .npz, with a column for each table")
    add("--memory", metavar="SIZE", help="what all tables together may take, such as 8G")
    add("--column", action="append", default=[], metavar="NAME", help="default: all with ids")
    add("--strings", action="store_true", help="count the values of a CSV file as text")
    add("--dim", type=int, default=16, metavar="D", help="the width of the rows (default: 16)")
    add("--optimizer", choices=list(OPTIMIZERS), default="adam", help="default: adam")
    add(
        "--growth",
        type=float,
        default=1.25,
        metavar="X",
        help="a table's size over the rows that the sample gives it (default: 1.25)",
    )
    add("--json", action="store_true", help="print JSON")
