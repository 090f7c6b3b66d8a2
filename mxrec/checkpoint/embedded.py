"""A table inside a file of TensorFlow's or Keras's: an object checkpoint, or a Keras file.

It is stored as the arrays of a checkpoint's shard, and their versioned JSON header as bytes.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import json
import re
from typing import Any, Mapping, NoReturn

import numpy as np
import tensorflow as tf

from mxrec.checkpoint import packing
from mxrec.compat import tracking
from mxrec.embedding.table.shards import shard_of
from mxrec.embedding.table.table import ON_NEW_TABLE, StaticEmbTable, inner_of
from mxrec.format.aligned import zeros
from mxrec.format.contents import NO_PROGRESS
from mxrec.format.header import GROUPS, Header, Layout
from mxrec.runtime.scopes import HOST

HEADER = "header"
_EMPTY = Header(1, 0, NO_PROGRESS, dict.fromkeys(GROUPS, 0))
_DTYPES = {
    HEADER: np.dtype(np.uint8),
    **{
        f"{group}.{column}": _EMPTY.layout(group, column).dtype
        for group in ("rows", "waiting")
        for column in GROUPS[group]
    },
}
# A restore fails if it asks for a tensor that the file lacks, so an object checkpoint can gain
# none. These arrays follow its header, after a zero byte.
_EXTRA = [f"accumulated.{column}" for column in GROUPS["accumulated"]]

_TOO_LARGE = (
    "this kind of file passes through memory whole, and the table does not fit. Without "
    "max_shard_size, call save_weights with a .weights.h5 file, or use "
    "mxrec.keras.callbacks.Checkpoint"
)


class EmbeddedTable(tracking.Tensors):
    """Saves and loads an eager table whole. It evicts nothing."""

    def __init__(self, table: StaticEmbTable) -> None:
        self.table = table
        self.about = inner_of(table).about

    def prepare_save(self) -> None:
        if shard_of(inner_of(self.table))[1] > 1:
            raise RuntimeError(
                f"{self.about}this file would hold only one of its shards; save the model "
                "with mxrec.keras.callbacks.Checkpoint, or its tables alone with "
                "mxrec.EmbeddingTableSaver(mxrec.keras.get_tables(model))"
            )

    def require_room(self, layouts: Mapping[str, Layout]) -> None:
        """For a file that is read whole. One that could not be read back is not written."""
        packing.require_room(inner_of(self.table), layouts, _TOO_LARGE)

    def in_memory(self, _: Any, layouts: Mapping[str, Layout]) -> dict[str, np.ndarray]:
        self.require_room(layouts)
        return {name: zeros(shape, dtype) for name, (dtype, shape) in layouts.items()}

    def encode(self, header: Mapping[str, Any]) -> np.ndarray:
        return np.frombuffer(json.dumps({**header, "name": self.table.name}).encode(), np.uint8)

    def decode(self, arrays: Mapping[str, Any], source: str) -> dict[str, Any]:
        header = header_in(arrays)
        if header is None:
            raise ValueError(f"{self.about}{source} has no table in its place")
        return header

    def may_be_called(self, stored: str) -> bool:
        """A table may be named after its layer, which Keras numbers anew in each model."""
        return re.sub(r"_\d+", "", stored) == re.sub(r"_\d+", "", self.table.name)

    def load(self, arrays: Mapping[str, Any], source: str) -> None:
        header = self.decode(arrays, source)
        # Files match objects by their place, so another table's rows may be there.
        stored = str(header.get("name", self.table.name))
        if not self.may_be_called(stored):
            raise ValueError(
                f'{self.about}{source} has the table "{stored}" in its place. Build the model\'s '
                "layers with the names and in the order with which they were saved, or load tables "
                "by name: pass skip_mismatch=True to load_weights, or use mxrec.EmbeddingTableSaver"
            )
        packing.unpack(self.table, [(header, arrays)], source)()

    def empty(self) -> dict[str, tf.Tensor]:
        if inner_of(self.table).graph is not None:
            raise RuntimeError(
                f"{self.about}it belongs to a session, whose rows an object checkpoint cannot "
                "reach; save the graph with tf.train.Saver or mxrec.Saver"
            )
        if not tf.executing_eagerly():
            raise RuntimeError(f"{self.about}save or restore it outside tf.function")
        with tf.device(HOST):
            return {_key(name): tf.constant(np.zeros(0, dtype)) for name, dtype in _DTYPES.items()}

    def save(self) -> dict[str, tf.Tensor]:
        tensors = self.empty()
        self.prepare_save()
        header, arrays = packing.pack(self.table, allocate=self.in_memory)
        with tf.device(HOST):
            extra = [arrays.pop(name).ravel().view(np.uint8) for name in _EXTRA if name in arrays]
            parts = [self.encode(header), np.zeros(1 if extra else 0, np.uint8), *extra]
            tensors[HEADER] = tf.constant(np.concatenate(parts))
            for name, array in arrays.items():
                tensors[_key(name)] = _tensor(array, _DTYPES[name])
        return tensors

    def restore(self, tensors: Mapping[str, tf.Tensor]) -> None:
        arrays = {name: np.asarray(tensors[_key(name)]) for name in _DTYPES}
        text, _, extra = arrays[HEADER].tobytes().partition(b"\0")
        arrays[HEADER], rest = np.frombuffer(text, np.uint8), io.BytesIO(extra)
        layouts = Header.from_json(self.decode(arrays, "the checkpoint")).arrays()
        for name, layout in layouts.items():
            dtype, shape = layout
            if name in _EXTRA:
                arrays[name] = np.frombuffer(rest.read(layout.nbytes), dtype).reshape(shape)
            elif name in arrays and dtype != arrays[name].dtype:
                arrays[name] = arrays[name].view(dtype)[: np.prod(shape)].reshape(shape)
        self.load(arrays, "the checkpoint")

    def refuse_async_save(self) -> NoReturn:
        raise RuntimeError(
            f"{self.about}with enable_async, its rows would be of a later step than the dense "
            "weights; leave that option out"
        )

    def refuse_saved_model(self) -> NoReturn:
        instead = "mxrec.export_saved_model"
        if inner_of(self.table).graph is None:
            instead = "mxrec.keras.export_saved_model(model, export_dir), or a model's own export()"
        raise RuntimeError(f"{self.about}this SavedModel would lack its rows; use {instead}")


def header_in(arrays: Mapping[str, Any]) -> dict[str, Any] | None:
    """None unless the arrays are those of a table."""
    try:
        header = json.loads(np.asarray(arrays[HEADER]).tobytes())
    except (KeyError, ValueError):
        return None
    return header if isinstance(header, dict) else None


def _tensor(array: np.ndarray, dtype: np.dtype) -> tf.Tensor:
    """A restore must know a tensor's type beforehand, so narrower numbers go in as their bits."""
    if array.dtype != dtype:
        array = np.pad(array.ravel(), (0, array.size % 2)).view(dtype)
    if not hasattr(array, "__dlpack__"):
        return tf.constant(array)
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())  # This makes no copy.


def _key(name: str) -> str:
    """TensorFlow escapes a dot in a checkpoint's key twice when it saves, and once to restore."""
    return name.replace(".", "_")


@functools.lru_cache(maxsize=None)
def _import_keras() -> None:
    """A Keras layer of the user's own may keep a table, and its files must then hold the rows."""
    with contextlib.suppress(ImportError):  # There is no Keras that mxrec can use.
        importlib.import_module("mxrec.keras")


tracking.save_as_tensors(StaticEmbTable, EmbeddedTable)
ON_NEW_TABLE["eager"].append(_import_keras)
