"""A table as a part of a Keras model: the one sublayer of all the layers that use it."""

from __future__ import annotations

import json
import weakref
from typing import Any, Mapping, NoReturn

import keras
import numpy as np
import tensorflow as tf

from mxrec.checkpoint import packing
from mxrec.checkpoint.format.header import GROUPS, Header, Layout
from mxrec.checkpoint.save import evicting
from mxrec.keras import callers, receipts
from mxrec.keras.anchor import Anchor
from mxrec.optimizers.base import SparseOptimizer
from mxrec.runtime import checks, compat, state
from mxrec.runtime.scopes import HOST
from mxrec.specs.contents import NO_PROGRESS
from mxrec.table.shards import live_contents, shard_of
from mxrec.table.table import StaticEmbTable, inner_of

_holders: weakref.WeakValueDictionary[int, TableHolder] = weakref.WeakValueDictionary()

# A table is stored as the arrays of a checkpoint's shard, and its versioned JSON header as bytes.
_HEADER = "header"
_EMPTY = Header(1, 0, NO_PROGRESS, dict.fromkeys(GROUPS, 0))
_DTYPES = {
    _HEADER: np.dtype(np.uint8),
    **{
        f"{group}.{column}": _EMPTY.layout(group, column).dtype
        for group in ("rows", "waiting")
        for column in GROUPS[group]
    },
}

EXPORT_ADVICE = (
    "model.export and tf.saved_model.save would leave its rows behind; use "
    "mxrec.keras.export_saved_model(model, export_dir)"
)


class TableHolder(compat.CheckpointHooks, keras.layers.Layer):
    """Keras visits a shared sublayer once, so a shared table takes one step and is saved once."""

    def __init__(self, table: StaticEmbTable) -> None:
        super().__init__(name="table", dtype="float32")
        self.table = table
        self.inner = inner_of(table)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.anchor = Anchor(self.inner)
        # Keras hides layers in lists from tf.train.Checkpoint, which then reaches their weights
        # through the optimizer alone.
        self.anchor.saved_with["table"] = self
        self.built = True

    @classmethod
    def of(cls, table: StaticEmbTable) -> TableHolder:
        holder = _holders.get(id(table))
        if holder is None:
            holder = _holders[id(table)] = cls(table)
        return holder

    def join(self, layer: keras.layers.Layer, optimizer: SparseOptimizer | None) -> None:
        """Adds a layer to those that use the table. They have one optimizer between them."""
        own = self.anchor.optimizer
        if own is None and optimizer is not None:
            optimizer.check_table(self.inner)
            self.anchor.optimizer = optimizer
        elif own is not None and optimizer is not None and not _alike(own, optimizer):
            raise ValueError(
                f"{self.inner.about}another layer trains it with {own.get_name()}, and an id takes "
                "one step for all of them; pass that same optimizer, or none"
            )
        self.users.add(layer)
        self.trainable = layer.trainable

    @property
    def trainable(self) -> bool:
        return self.anchor.trainable

    @trainable.setter
    def trainable(self, _: bool) -> None:
        """Keras sets this whenever a user's is set. Freezing one user must not freeze the rest."""
        self.anchor.trainable = self.inner.spec.trainable and any(u.trainable for u in self.users)

    def save_own_variables(self, store: Any) -> None:
        def allocate(header: dict[str, Any], layouts: dict[str, Layout]) -> dict[str, Any]:
            store[_HEADER] = self._encode(header)
            # Straight into the file where that can be, as the store would copy each array twice.
            group = compat.keras_hdf5_group(store)
            return {
                name: np.empty(shape, dtype)
                if group is None
                else group.create_dataset(name, shape, dtype)
                for name, (dtype, shape) in layouts.items()
            }

        self._prepare_save()
        _, arrays = packing.pack(self.table, allocate=allocate)
        for name in [name for name in arrays if isinstance(arrays[name], np.ndarray)]:
            store[name] = arrays.pop(name)

    def load_own_variables(self, store: Any) -> None:
        names = store.keys()
        self._load({name: np.asarray(store[name]) for name in names}, "the Keras file")

    def _prepare_save(self) -> None:
        if shard_of(self.inner)[1] > 1:
            raise RuntimeError(
                f"{self.inner.about}this file would hold only one of its shards; save the tables "
                "with mxrec.EmbeddingTableSaver(mxrec.keras.get_tables(model)), and the dense "
                "weights from model.get_weights()"
            )
        # Nothing touches a frozen layer's rows, so all would go. And one rank's save must not
        # change its copy of a "DP" table.
        evicts = self.trainable and all(layer.evict_on_save for layer in self.users)
        if evicts and state.current().size == 1:
            live = list(zip([self.inner], live_contents([self.inner], None)))
            evicting.evict(live, unless_just_loaded=True, way_out="evict_on_save=False")

    def _encode(self, header: dict[str, Any]) -> np.ndarray:
        text = json.dumps({**header, "next_receipt": self.anchor.ledger.next_place})
        return np.frombuffer(text.encode(), np.uint8)

    def _load(self, arrays: Mapping[str, np.ndarray], source: str) -> None:
        try:
            header = json.loads(arrays[_HEADER].tobytes())
        except (KeyError, ValueError):
            raise ValueError(f"{self.inner.about}{source} has no table in its place") from None
        restore = packing.unpack(self.table, [(header, arrays)], source)
        what = f"{self.inner.about}{source} is damaged: next_receipt"
        place = checks.integer(what, header.get("next_receipt"), 0, receipts.PLACES - 1)
        restore()
        # An optimizer that accumulates has saved receipts, whose places new ones must not take.
        self.anchor.ledger.next_place = place

    def to_tensors(self) -> dict[str, tf.Tensor]:
        if not tf.executing_eagerly():
            raise RuntimeError(f"{self.inner.about}save or restore it outside tf.function")
        # A restore calls this too, only to learn the names and types.
        with tf.device(HOST):
            tensors = {name: tf.constant(np.zeros(0, dtype)) for name, dtype in _DTYPES.items()}
            if not callers.in_module(*compat.RESTORING_MODULES):
                self._prepare_save()
                header, arrays = packing.pack(self.table)
                tensors[_HEADER] = tf.constant(self._encode(header))
                for name, array in arrays.items():  # Unlike tf.constant, this makes no copy.
                    tensors[name] = tf.experimental.dlpack.from_dlpack(array.__dlpack__())
        return {_key(name): tensor for name, tensor in tensors.items()}

    def from_tensors(self, tensors: Mapping[str, tf.Tensor]) -> None:
        self._load({name: np.asarray(tensors[_key(name)]) for name in _DTYPES}, "the checkpoint")

    def refuse_async_save(self) -> NoReturn:
        raise RuntimeError(
            f"{self.inner.about}with enable_async, its rows would be of a later step than the "
            "dense weights; leave that option out"
        )

    def refuse_saved_model(self) -> NoReturn:
        raise RuntimeError(self.inner.about + EXPORT_ADVICE)


def _key(name: str) -> str:
    """TensorFlow escapes a dot in a checkpoint's key twice when it saves, and once to restore."""
    return name.replace(".", "_")


def _alike(first: SparseOptimizer, second: SparseOptimizer) -> bool:
    def same(one: Any, other: Any) -> bool:
        if compat.is_schedule(one) and type(one) is type(other):
            return one is other or one.get_config() == other.get_config()
        return one is other or (isinstance(one, (str, int, float)) and one == other)

    ours, theirs = first.get_config(), second.get_config()
    return type(first) is type(second) and all(same(ours[key], theirs[key]) for key in ours)


def holders_in(model: keras.layers.Layer) -> list[TableHolder]:
    if not isinstance(model, keras.layers.Layer):
        raise checks.refuse("model", "a Keras 3 model or layer", model)
    return [layer for layer in compat.keras_sublayers(model) if isinstance(layer, TableHolder)]


def get_tables(model: keras.layers.Layer) -> list[StaticEmbTable]:
    """The tables of a model's layers, at any depth, each once."""
    return [holder.table for holder in holders_in(model)]
