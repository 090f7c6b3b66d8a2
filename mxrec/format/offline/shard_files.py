"""Writes the files of a step from chunks, for the commands, which have no live table."""

from __future__ import annotations

import contextlib
import os
from typing import Iterator, Mapping

from mxrec.format import files, writing
from mxrec.format.contents import Chunk
from mxrec.format.folder import Folder
from mxrec.format.header import Layout
from mxrec.format.manifest import Save
from mxrec.io import overlap
from mxrec.io.progress import Advance

_LOCK_SECS = 300


@contextlib.contextmanager
def saving(folder: Folder, plan: writing.Plan) -> Iterator[None]:
    """As `writing.saving`, but a failure leaves not even the folders that it has made."""
    made, above = [], folder.path
    while folder.fs.is_local and above and not folder.fs.exists(above):
        made.append(above)
        above = os.path.dirname(above.rstrip("/"))
    try:
        with writing.saving(folder, plan, _LOCK_SECS):
            yield
    except BaseException:
        with contextlib.suppress(OSError):
            for path in made:
                os.rmdir(path)
        raise


def array_path(folder: Folder, save: Save, table: int, shard: int, array: str) -> str:
    return os.path.join(folder.step_folder(save.step), save.array_name(table, shard, array))


def write(
    folder: Folder,
    save: Save,
    table: int,
    shard: int,
    layouts: Mapping[str, Layout],
    chunks: Iterator[Chunk],
    advance: Advance,
) -> dict[str, str]:
    """Stores these arrays, which each chunk continues by name. Gives their checksums."""
    writers = {}
    with contextlib.ExitStack() as stack:
        for name, layout in layouts.items():
            writer = files.ArrayWriter(array_path(folder, save, table, shard, name), layout)
            writers[name] = stack.enter_context(contextlib.closing(writer))

        def append(chunk: Chunk) -> None:
            for name, array in chunk.items():
                if array.size:
                    writers[name].append(array)
                    advance(array.nbytes)

        overlap.write_behind(chunks, append)
    overlap.for_each(writers.values(), lambda writer: folder.fs.sync(writer.path))
    return {name: writer.checksum() for name, writer in writers.items()}
