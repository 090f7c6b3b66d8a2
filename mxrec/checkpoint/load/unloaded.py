"""Keeps a table from being used with variables that were restored without it."""

from __future__ import annotations

from mxrec.embedding.table.table import InnerTable
from mxrec.format.contents import Contents


def require_load(
    table: InnerTable, contents: Contents, source: str, is_stale: bool = False
) -> None:
    """Makes the table's next use an error, unless the program loads or clears it first.

    A table that has just been loaded is left alone, since a program may restore its two halves in
    either order, unless `is_stale` says that its rows came with other variables. A frozen one whose
    rows the program itself gives is left alone too.
    """
    contents.reserve()
    is_loaded = contents.is_just_loaded() and not is_stale
    if is_loaded or (not table.spec.trainable and table.spec.weights is not None):
        contents.release()
        return
    contents.require_load(
        f"the variables were restored from {source}, but its rows were not. Load them with "
        'mxrec.EmbeddingTableSaver. If the table is new, pass missing="empty" to one of mxrec\'s '
        "savers, or run its clear()"
    )
