"""Reads, describes and verifies stored tables, without a runtime or a session."""

from __future__ import annotations

import dataclasses
import os
from typing import Any, Iterable, Iterator, Mapping, Sequence

import numpy as np

from mxrec.config import checks
from mxrec.config.table_spec import check_name
from mxrec.format.contents import Chunk
from mxrec.format.files import ArrayFile
from mxrec.format.header import GROUPS, Header, Layout
from mxrec.format.manifest import Save, StoredTable
from mxrec.format.merging import Merged
from mxrec.format.opening import Opened, Place
from mxrec.io import overlap, progress, signals


def verify_files(files: Sequence[ArrayFile], action: str, shown: bool = True) -> None:
    """Raises `ValueError`, naming a file, unless all are as they were saved."""
    for file in files:
        file.check_size()
    with progress.bar(action, sum(file.layout.nbytes for file in files), shown) as advance:

        def note(done: int) -> None:
            signals.safe_point()
            advance(done)

        largest_first = sorted(files, key=lambda file: -file.nbytes)
        overlap.for_each(largest_first, lambda file: file.verify(note))


def stored_rows(opened: Opened, name: str) -> tuple[Merged, int]:
    """A table's rows at a step, from all shards and deltas, and their dimension."""
    folder, step = opened.folder, opened.step
    with folder.fs.listing(folder.path):
        chain = folder.chain(opened.manifest, check_name(name))
        for link in chain:
            for file in link.files():
                file.check_size()
    rows = Merged([link.shards for link in chain], "rows")
    if rows.count != chain[-1].size:
        raise ValueError(
            f"{checks.about(name)}{folder.describe(step)} is damaged: it holds {rows.count} rows, "
            f"and its manifest says {chain[-1].size}"
        )
    return rows, chain[-1].dim


def describe_step(opened: Opened) -> dict[str, Any]:
    """What a step's manifest says, and any `error` that manifests alone reveal."""
    tables, error = opened.manifest.tables, None
    try:
        with opened.folder.fs.listing(opened.folder.path):
            for name in tables:
                opened.folder.check_links(opened.manifest, name)
    except (ValueError, OSError) as fault:
        error = str(fault)
    described = [
        {
            "name": name,
            "rows": table.size,
            "dim": table.dim,
            "optimizer": table.shards[0].header.progress.rule or None,
            "shards": len(table.shards),
            "bytes": sum(file.nbytes for file in table.files()),
            "base_step": None if table.base is None else table.base.step,
        }
        for name, table in tables.items()
    ]
    attached = {name: file.nbytes for name, file in opened.manifest.attachments.items()}
    extra = {"attachments": attached} if attached else {}
    return {"step": opened.step, "tables": described, **extra, "error": error}


class Verifier:
    """Reads all that loads of some steps would, but each file once. Give it the newest first."""

    def __init__(self) -> None:
        self._sound: set[tuple[Save, str]] = set()

    def verify(self, opened: Opened) -> None:
        """Raises `ValueError` for a damaged step. A link of a sound chain is sound already."""
        for attachment in opened.manifest.attachments.values():
            attachment.verify()
        for name in opened.manifest.tables:
            if (opened.manifest.save, name) not in self._sound:
                chain = opened.folder.chain(opened.manifest, name)
                saves = [*(link.base for link in chain[1:] if link.base), opened.manifest.save]
                unread = [link for link, s in zip(chain, saves) if (s, name) not in self._sound]
                verify_files([file for link in unread for file in link.files()], f"checking {name}")
                stored_rows(opened, name)
                self._sound.update((save, name) for save in saves)


def read_table(
    save_path: str | os.PathLike[str],
    name: str,
    global_step: int | None = None,
    *,
    columns: Sequence[str] = ("ids", "values"),
) -> tuple[np.ndarray, ...]:
    """A stored table as `(keys [n], values [n, dim])`, or other columns, in any order of rows.

    It needs neither TensorFlow nor `mxrec.init`.

    Args:
      save_path: the checkpoint folder, or a prefix that `mxrec.Saver` gave, as a path or a URL.
      name: the table's name.
      global_step: by default, the step that was saved last.
      columns: some of `"ids"` (int64), `"values"` (float32 `[n, dim]`), `"state"` (the optimizer's,
        float32 `[n, width]`), `"counts"` (uint32), and `"times"` and `"ticks"` (int64, the time and
        the ordinal of the last training lookup). Only their files are read, and that of the ids.

    Returns:
      A NumPy array for each column, in that order. All have the rows in the same order.

    Raises:
      ValueError: a column is unknown, the step or the table is missing, or a file is damaged.
      OSError: the disk or the server failed.

    >>> with tf.Graph().as_default(), tf.Session() as sess:
    ...     table = mxrec.get_embedding_table("item", 2, 10, weights=([7], [[0.5, 1.5]]))
    ...     _ = sess.run(mxrec.get_init_hashtable_op())
    ...     mxrec.EmbeddingTableSaver([table]).save(sess, "ckpt", 1)
    >>> [array.tolist() for array in mxrec.read_table("ckpt", "item")]
    [[7], [[0.5, 1.5]]]
    >>> [array.tolist() for array in mxrec.read_table("ckpt", "item", columns=("ids", "counts"))]
    [[7], [0]]
    """
    if not isinstance(columns, (list, tuple)) or not columns:
        raise checks.refuse("columns", 'a tuple of names, such as ("ids", "counts")', columns)
    for column in columns:
        checks.choice("each of columns", column, GROUPS["rows"])

    def read(opened: Opened) -> tuple[np.ndarray, ...]:
        rows, _ = stored_rows(opened, name)
        header = leading_header(opened.manifest.tables[name])
        # As float32, however the rows are stored.
        whole = dataclasses.replace(header, lengths={"rows": rows.count}, exact_state=None)
        layouts = {column: whole.layout("rows", column) for column in columns}
        arrays = _gathered(row_chunks(rows, header, columns), layouts)
        return tuple(arrays[column] for column in columns)

    return Place(save_path).read(global_step, read)


def leading_header(table: StoredTable) -> Header:
    """That of the shard which has had the most updates. Its optimizer is the table's."""
    return max((s.header for s in table.shards), key=lambda h: h.progress.counters.get("step", 0))


def row_chunks(rows: Any, header: Header, columns: Sequence[str]) -> Iterator[Chunk]:
    """Some columns of `Merged` rows, and their ids. A row that lacks state gets a new row's."""
    first_state = np.array([header.progress.first_state], np.float32)
    for chunk in rows.chunks(list(dict.fromkeys(["ids", *columns])), header.state_kind):
        if "state" in columns and "state" not in chunk:
            chunk = {**chunk, "state": first_state.repeat(len(chunk["ids"]), axis=0)}
        yield chunk


def _gathered(chunks: Iterable[Chunk], layouts: Mapping[str, Layout]) -> Chunk:
    arrays, start = {name: np.empty(shape, dtype) for name, (dtype, shape) in layouts.items()}, 0
    for chunk in chunks:
        end = start + len(chunk["ids"])
        for name, array in arrays.items():
            array[start:end] = chunk[name]
        start = end
    return arrays


def as_arrays(rows: Merged, dim: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and the values of all these rows."""
    layouts = {
        "ids": Layout(np.dtype(np.int64), (rows.count,)),
        "values": Layout(np.dtype(np.float32), (rows.count, dim)),
    }
    arrays = _gathered(rows.chunks(list(layouts)), layouts)
    return arrays["ids"], arrays["values"]
