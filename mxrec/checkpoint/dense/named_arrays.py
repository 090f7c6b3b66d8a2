"""Dense weights as named arrays in an `.npz` file inside the step, for Keras's callback."""

from __future__ import annotations

import io
from typing import Any, Callable, Dict

import numpy as np

from mxrec.checkpoint.dense.interface import DenseReader, DenseWriter
from mxrec.format import attachments, manifest
from mxrec.format.folder import Folder
from mxrec.format.manifest import Manifest, Save
from mxrec.format.offline.reading import read_table

Arrays = Dict[str, np.ndarray]

# In a weight's label, this marks the name of a layer that the user has not named.
UNNAMED = "#"

_FILE = "keras.npz"
# Some checkpoints have the file as a table: its length and then its bytes, three to a
# float32, in the rows 0, 1, 2, ...
_AS_TABLE = manifest.KERAS_DENSE_TABLE


class ArraysWriter(DenseWriter):
    name, kind = _FILE, "keras"

    def __init__(self, arrays: Arrays) -> None:
        self._arrays = arrays

    def write(self, folder: Folder, save: Save) -> Any:
        file = io.BytesIO()
        np.savez(file, **self._arrays)  # type: ignore[arg-type]
        return attachments.attach(folder, save, {_FILE: file.getvalue()})


class ArraysReader(DenseReader):
    """`prepare` checks the stored arrays, and gives the function that assigns them."""

    name = _FILE

    def __init__(self, prepare: Callable[[Arrays], Callable[[], None]]) -> None:
        self._prepare = prepare

    def check(self, folder: Folder, stored: Manifest) -> None:
        with stored_arrays(folder, stored) as file:
            self._assign = self._prepare({name: file[name] for name in file.files})

    def restore(self) -> bool:
        self._assign()
        return True


def stored_arrays(folder: Folder, stored: Manifest) -> Any:
    """A mapping that reads each array when it is asked for, and a context manager."""
    return np.load(io.BytesIO(_read(folder, stored)))


def _read(folder: Folder, stored: Manifest) -> bytes:
    if _FILE in stored.attachments:
        return stored.attachments[_FILE].read()
    if _AS_TABLE not in stored.tables:
        raise ValueError(
            f"{folder.describe(stored.save.step)} has no dense weights of a Keras model, as "
            "another saver has written it; load its rows with mxrec.EmbeddingTableSaver, and give "
            "the callback a folder of its own"
        )
    ids, rows = read_table(folder.path, _AS_TABLE, stored.save.step)
    data = rows[np.argsort(ids)].astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3].tobytes()
    return data[8 : 8 + int.from_bytes(data[:8], "little")]
