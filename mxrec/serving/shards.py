"""Brings the shards of a live table to rank 0, through files."""

from __future__ import annotations

from pathlib import Path
from typing import Iterator

import numpy as np

from mxrec.embedding.table.shards import shard_numbers, shard_of
from mxrec.embedding.table.table import InnerTable
from mxrec.format.contents import Contents
from mxrec.io import signals
from mxrec.runtime.ranks import world
from mxrec.serving.layouts import Arrays, Source

_CHUNK_BYTES = 2**21


def _chunk_rows(table: InnerTable) -> int:
    return _CHUNK_BYTES // (4 * table.spec.dimension + 8)


def write_shard(table: InnerTable, contents: Contents, stem: Path) -> None:
    """Leaves this rank's ids and rows in files named after `stem`, for `merge_shards`."""
    if shard_of(table)[0] == world.communicator().rank:  # If not, it is a copy of rank 0's.
        for shard, own in zip(shard_numbers(table), contents.shards()):
            _write(table, shard, own, stem)


def _write(table: InnerTable, shard: int, contents: Contents, stem: Path) -> None:
    base = contents.base()
    ids, rows, saved_as = (Path(f"{stem}.{shard}.{part}") for part in ("ids", "rows", "save"))
    with contents.snapshot() as snapshot, ids.open("wb") as of_ids, rows.open("wb") as of_rows:
        for chunk in snapshot.rows(_chunk_rows(table)):
            signals.safe_point()
            of_ids.write(chunk["ids"].data)
            of_rows.write(chunk["values"].data)
    # Asked afterwards, since another thread may be training.
    saved_as.write_text(base if base and _is_unchanged(contents, base) else "")


def _is_unchanged(contents: Contents, base: str) -> bool:
    with contents.snapshot(base) as changes:
        return changes.incremental and not changes.row_count and not changes.removed_count


def merge_shards(table: InnerTable, stem: Path) -> tuple[Source, int, str]:
    """The rows of all shards, their number, and the base name of a save that has just those."""
    dim, step, shards = table.spec.dimension, _chunk_rows(table), range(shard_of(table)[1])

    def source(columns: list[str]) -> Iterator[Arrays]:
        for name in (f"{stem}.{shard}" for shard in shards):
            with open(f"{name}.ids", "rb") as of_ids, open(f"{name}.rows", "rb") as of_rows:
                while of_ids.peek(1):
                    chunk: Arrays = {"ids": np.frombuffer(of_ids.read(8 * step), np.int64)}
                    if "values" in columns:
                        values = np.frombuffer(of_rows.read(4 * dim * step), np.float32)
                        chunk["values"] = values.reshape(-1, dim)
                    yield chunk

    saves = {Path(f"{stem}.{shard}.save").read_text() for shard in shards}
    count = sum(Path(f"{stem}.{shard}.ids").stat().st_size for shard in shards) // 8
    return source, count, saves.pop() if len(saves) == 1 else ""
