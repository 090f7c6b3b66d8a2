"""A table as a part of a Keras model: the one sublayer of all the layers that use it."""

from __future__ import annotations

import contextlib
import re
import threading
import weakref
from typing import Any, Iterator, Mapping

import numpy as np
import tensorflow as tf

from mxrec.checkpoint import embedded, packing
from mxrec.checkpoint.save import evicting
from mxrec.compat.keras import models, versions
from mxrec.compat.keras.tracking import SUBLAYERS
from mxrec.compat.keras.versions import IS_KERAS_3, keras
from mxrec.compat.tracking import SavedAsTensors, attributes_of
from mxrec.config import checks
from mxrec.embedding.optimizers.base import SparseOptimizer
from mxrec.embedding.table.shards import initialized_contents, live_contents
from mxrec.embedding.table.table import StaticEmbTable, inner_of
from mxrec.format.header import Layout
from mxrec.keras import rules, weight
from mxrec.keras.proxy import Proxy
from mxrec.runtime import state

_holders: weakref.WeakValueDictionary[int, TableHolder] = weakref.WeakValueDictionary()
# A save knows by its `id` what it has visited, so these must live as long as their layer does.
_kept: weakref.WeakKeyDictionary[Any, dict[str, TableHolder]] = weakref.WeakKeyDictionary()
_thread = threading.local()


class TableHolder(SavedAsTensors, keras.layers.Layer):
    """Keras visits a shared sublayer once, so a shared table takes one step and is saved once.

    Attributes:
      users: mxrec's layers on the table. It has none if only a layer of the user's own keeps it.
      collections: how many `EmbeddingCollection`s hold one of those.
      is_sized: whether a layer, and not the config file, gave the table its size.
      is_named: whether the user chose its name. The names that Keras gives differ between models.
    """

    table: StaticEmbTable

    def __init__(self, table: StaticEmbTable) -> None:
        super().__init__(name="table", dtype="float32")
        object.__setattr__(self, "table", table)  # If tracked, it would be saved twice.
        self.inner = inner_of(table)
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.collections = 0
        self.is_sized, self.is_named = False, True
        self.proxy = Proxy(self.inner)
        self.weight = self.proxy.weight = weight.make_weight(self.proxy, self)
        self.built = True

    @classmethod
    def of(cls, table: StaticEmbTable) -> TableHolder:
        holder = _holders.get(id(table))
        if holder is None:
            holder = _holders[id(table)] = cls(table)
        return holder

    def join(self, layer: keras.layers.Layer, optimizer: SparseOptimizer | None) -> None:
        """Adds a layer to those that use the table. They have one optimizer between them."""
        own = self.proxy.optimizer
        if own is None and optimizer is not None:
            optimizer.check_table(self.inner)
            self.proxy.optimizer = optimizer
        elif own is not None and optimizer is not None and not rules.alike(own, optimizer):
            raise ValueError(
                f"{self.inner.about}another layer trains it with {own.get_name()}, and an id takes "
                "one step for all of them; pass that same optimizer, or none"
            )
        self.users.add(layer)
        self.trainable = layer.trainable

    @property
    def trainable(self) -> bool:
        return self.weight.trainable if IS_KERAS_3 else self._is_trained()

    @trainable.setter
    def trainable(self, _: bool) -> None:
        """Keras sets this whenever a user's is set. Freezing one user must not freeze the rest."""
        if IS_KERAS_3:
            self.weight.trainable = self._is_trained()

    def _is_trained(self) -> bool:
        return self.inner.spec.trainable and any(user.trainable for user in self.users)

    @property
    def evicts(self) -> bool:
        """Whether a save drops its cold rows. Nothing refreshes frozen rows, so all would go."""
        return self._is_trained() and all(layer.evict_on_save for layer in self.users)

    def _as_tensors(self) -> _Held:
        return _Held(self)

    def save_own_variables(self, store: Any) -> None:
        held = _Held(self)

        def allocate(header: dict[str, Any], layouts: dict[str, Layout]) -> dict[str, Any]:
            store[embedded.HEADER] = held.encode(header)
            # Straight into the file where that can be, as the store would copy each array twice.
            group = models.hdf5_group(store)
            if group is None:
                return held.in_memory(header, layouts)
            if group.file.driver == "fileobj":  # Keras builds a .keras file in memory.
                held.require_room(layouts)
            return {
                name: group.create_dataset(name, shape, dtype)
                for name, (dtype, shape) in layouts.items()
            }

        held.prepare_save()
        _, arrays = packing.pack(self.table, allocate=allocate)
        for name in [name for name in arrays if isinstance(arrays[name], np.ndarray)]:
            store[name] = arrays.pop(name)

    def load_own_variables(self, store: Any) -> None:
        arrays = models.stored_arrays(store)
        header, misplaced = embedded.header_in(arrays), getattr(_thread, "misplaced", None)
        is_own = header is not None and header.get("name") in (self.table.name, None)
        if misplaced is not None and self.is_named:
            if not is_own:
                misplaced[id(self)] = self
                return
            misplaced.pop(id(self), None)
        if header is None and not self.users:
            self._require_rows()
        else:
            _Held(self).load(arrays, "the Keras file")

    def _require_rows(self) -> None:
        """Some files lack the tables of a user's own layers, which programs then load apart."""
        (contents,) = initialized_contents([self.inner], None)
        if contents.is_as_new():
            contents.require_load(
                "the Keras file that its model was loaded from does not hold it. Load it with "
                "mxrec.EmbeddingTableSaver, or call its clear() to start it empty"
            )


class _Held(embedded.EmbeddedTable):
    """The table in a file, by the settings of its layers."""

    def __init__(self, holder: TableHolder) -> None:
        super().__init__(holder.table)
        self._holder = holder

    def prepare_save(self) -> None:
        super().prepare_save()
        # One rank's save must not change its copy of a "DP" table.
        if self._holder.evicts and state.current().size == 1:
            tables = [self._holder.inner]
            live = list(zip(tables, live_contents(tables, None)))
            evicting.evict(live, unless_just_loaded=True, way_out="evict_on_save=False")

    def may_be_called(self, stored: str) -> bool:
        return stored == self.table.name or not self._holder.is_named

    def load(self, arrays: Mapping[str, Any], source: str) -> None:
        super().load(arrays, source)
        self._holder.proxy.forget_steps()


@contextlib.contextmanager
def deferring_mismatches() -> Iterator[dict[int, TableHolder]]:
    """A scope in which a named table that is not at its place in a file is only noted."""
    _thread.misplaced = {}
    try:
        yield _thread.misplaced
    finally:
        del _thread.misplaced


def kept_by(layer: keras.layers.Layer) -> dict[str, TableHolder]:
    """The tables among the attributes of a layer of the user's own, by their names in files."""
    if isinstance(layer, TableHolder):
        return {}
    kept = {}
    for attribute, value in attributes_of(layer):
        tables = [each for each in _parts(value, set()) if isinstance(each, StaticEmbTable)]
        for index, table in enumerate(each for each in tables if inner_of(each).graph is None):
            holder = kept[f"{attribute}_table_{index}"] = TableHolder.of(table)
            if not holder.users and layer.name in table.name and has_automatic_name(layer):
                holder.is_named = False
    if kept:
        _kept[layer] = kept
    return kept


def hidden_in(layer: keras.layers.Layer) -> Iterator[tuple[str, Any]]:
    """The tables in a layer's lists and dicts, which Keras 3 hides from object checkpoints."""
    yield from ((name, holder.table) for name, holder in kept_by(layer).items())
    if isinstance(layer, (keras.Sequential, keras.Function)):  # These show their layers.
        return
    for attribute, value in attributes_of(layer):
        if attribute != SUBLAYERS and isinstance(value, (dict, list, tuple)):
            within = [each for each in _parts(value, set()) if isinstance(each, keras.layers.Layer)]
            for index, holder in enumerate(h for each in within for h in holders_in(each)):
                yield f"{attribute}_rows_{index}", holder if holder.users else holder.table


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    """The tables and layers in an attribute, also within containers and modules."""
    if isinstance(value, (StaticEmbTable, keras.layers.Layer)):
        yield value
        return
    if id(value) in seen:
        return
    if isinstance(value, tf.Module):
        items = [item for _, item in attributes_of(value)]
    elif isinstance(value, dict):
        items = [value[key] for key in sorted(value, key=str)]
    else:
        items = list(value) if isinstance(value, (list, tuple)) else []
    seen.add(id(value))
    for item in items:
        if not isinstance(item, (str, bytes, int, float)):  # A vocabulary may be long.
            yield from _parts(item, seen)


def has_automatic_name(layer: keras.layers.Layer) -> bool:
    """Keras names a layer by its class and a number."""
    stem = re.sub(r"_\d+$|_", "", layer.name)
    kind = type(layer).__name__.replace("_", "").lower()
    return stem in (kind, f"private{kind}")


def holders_in(model: keras.layers.Layer) -> list[TableHolder]:
    """Those of mxrec's layers first, then those that the user's own layers keep."""
    if not isinstance(model, keras.layers.Layer):
        raise checks.refuse("model", "a Keras model or layer", model)
    layers = versions.sublayers(model)
    found = [layer for layer in layers if isinstance(layer, TableHolder)]
    found += [holder for layer in layers for holder in kept_by(layer).values()]
    return list({id(holder): holder for holder in found}.values())


def has_tables(model: Any) -> bool:
    return isinstance(model, keras.layers.Layer) and bool(holders_in(model))


def get_tables(model: keras.layers.Layer) -> list[StaticEmbTable]:
    """The tables of a model's layers, at any depth, each once.

    Args:
      model: a Keras model or layer.

    Returns:
      The `params` of mxrec's layers, and the tables that other layers keep as attributes.

    Raises:
      ValueError: `model` is not of the Keras in use.

    >>> layer = mxrec.keras.layers.Embedding(4, 100, name="item")
    >>> [table.name for table in mxrec.keras.get_tables(layer)]
    ['item']
    """
    return [holder.table for holder in holders_in(model)]
