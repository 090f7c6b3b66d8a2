"""Writes a stored table in formats that other tools open, a chunk at a time."""

from __future__ import annotations

import contextlib
import io
import os
import secrets
import zipfile
from typing import BinaryIO, Iterator

import numpy as np

from mxrec.format import files
from mxrec.format.header import Layout
from mxrec.format.merging import Merged
from mxrec.io import paths, progress


@contextlib.contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """A file that gets its name only if it is finished."""
    fs, folder = paths.file_system(path), os.path.dirname(path)
    if fs.is_local and not os.path.isdir(folder or "."):
        raise ValueError(f"cannot write {path}: there is no folder {folder}")
    # A store shows a file only once it has all of it.
    partial = os.path.join(folder, f"mxrec-{secrets.token_hex(8)}.partial") if fs.is_local else path
    try:
        with io.BufferedWriter(fs.create(partial)) as file:
            yield file
        fs.sync(partial)
        if partial != path:
            fs.move(partial, path)
    finally:
        fs.discard_unsent(partial)
        if partial != path:
            fs.remove(partial)


def write_npz(rows: Merged, dim: int, path: str) -> list[str]:
    """The arrays `keys` and `values`. Gives the paths written."""
    members = {
        "keys": ("ids", Layout(np.dtype("<i8"), (rows.count,))),
        "values": ("values", Layout(np.dtype("<f4"), (rows.count, dim))),
    }
    total = sum(layout.nbytes for _, layout in members.values())
    with contextlib.ExitStack() as stack:
        archive = stack.enter_context(zipfile.ZipFile(stack.enter_context(replacing(path)), "w"))
        advance = stack.enter_context(progress.bar("exporting", total))
        for name, (column, layout) in members.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                member.write(files.npy_header(layout))
                for chunk in rows.chunks(list(dict.fromkeys(["ids", column]))):
                    member.write(chunk[column].tobytes())
                    advance(chunk[column].nbytes)
    return [path]


def write_tsv(rows: Merged, dim: int, path: str) -> list[str]:
    """The vectors, and beside them their ids, for the projector. Gives the paths written."""
    ids_path = f"{os.path.splitext(path)[0]}.metadata.tsv"
    with contextlib.ExitStack() as stack:
        ids, vectors = (stack.enter_context(replacing(name)) for name in (ids_path, path))
        advance = stack.enter_context(progress.bar("exporting", rows.count, unit=" rows"))
        for chunk in rows.chunks(["ids", "values"]):
            np.savetxt(ids, chunk["ids"], "%d")
            np.savetxt(vectors, chunk["values"], ["%.9g"] * dim, "\t")  # Exact for float32.
            advance(len(chunk["ids"]))
    return [path, ids_path]


WRITERS = {".npz": write_npz, ".tsv": write_tsv}
