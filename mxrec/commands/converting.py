"""`mxrec convert`: checks the options, and says what has become of each table."""

from __future__ import annotations

import argparse

from mxrec.commands import terminal
from mxrec.config import checks
from mxrec.config.table_spec import MOST_DIM, MOST_ROWS
from mxrec.format.folder import Folder
from mxrec.format.manifest import KERAS_DENSE_TABLE
from mxrec.format.offline import converting
from mxrec.format.opening import Place

_LIMITS = {"keep_top": MOST_ROWS, "min_count": 2**32 - 1, "dim": MOST_DIM}


def convert(arguments: argparse.Namespace) -> int:
    given = {name: getattr(arguments, name) for name in _LIMITS}
    for name, value in given.items():
        if value is not None:
            checks.integer(f"--{name.replace('_', '-')}", value, 1, _LIMITS[name])
    source, folder = Place(arguments.source, "the source"), Folder(arguments.folder, "the folder")
    changes = converting.Changes(**given)
    step, (tables, dense) = source.read(
        arguments.step,
        lambda opened: (opened.step, converting.convert(opened, folder, arguments.table, changes)),
    )
    for table in tables:
        if table.name != KERAS_DENSE_TABLE:
            terminal.say(checks.about(table.name) + _outcome(table))
    along = f", with the dense weights ({', '.join(dense)})" if dense else ""
    terminal.say(f"wrote step {step} to {folder.path}{along}")
    if dense and any(table.mapper for table in tables):
        terminal.note(
            "the dense weights are as they were; if the shape of one follows a table's width, "
            "load the tables alone, with EmbeddingTableSaver"
        )
    return 0


def _outcome(table: converting.Converted) -> str:
    old, count = table.stored, table.rows.count
    parts = [f"{count:,} of {terminal.counted(old.size, 'row')}"]
    needed = max(table.sizes) * len(table.sizes)
    if count < old.size and needed > count:
        parts.append(f"which need a size of {needed:,} on {len(table.sizes)} ranks")
    if table.mapper is not None:
        parts.append(f"dimension {old.dim} to {table.dim}")
        if table.share_kept is not None:
            parts.append(f"which keeps {terminal.share(table.share_kept)} of their sum of squares")
        parts.append("with no optimizer state")
    return ", ".join(parts)
