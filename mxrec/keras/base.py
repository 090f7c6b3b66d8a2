"""What all the embedding layers share: their table, their config and the way they read."""

from __future__ import annotations

from typing import Any, Mapping

import keras
import tensorflow as tf

from mxrec import lifecycle
from mxrec.keras import callers, config, tfra
from mxrec.keras.holder import EXPORT_ADVICE, TableHolder
from mxrec.keras.inputs import first_inputs
from mxrec.lookup.pooled import COMBINERS
from mxrec.lookup.reader import Reader, check_id, is_substituted
from mxrec.optimizers.base import SparseOptimizer
from mxrec.runtime import checks, compat, state
from mxrec.specs.table import MOST_DIM
from mxrec.table.arguments import differences, make_spec
from mxrec.table.registry import configured_arguments, unlisted_table
from mxrec.table.table import StaticEmbTable, inner_of

CONFIG_VERSION = 1
_DEFAULT_SIZE = 2**20


class TableLayer(keras.layers.Layer):
    """A layer on one table. `Embedding` describes the arguments; a subclass gives `look_up`."""

    def __init__(
        self,
        embedding_size: int | None = None,
        device_vocabulary_size: int | None = None,
        *,
        optimizer: SparseOptimizer | None = None,
        combiner: str = "sum",
        initializer: Any = None,
        padding_id: int | None = None,
        name: str | None = None,
        table: StaticEmbTable | None = None,
        evict_on_save: bool = True,
        **table_arguments: Any,
    ) -> None:
        keywords = table_arguments
        given = {key: keywords.pop(key) for key in config.TABLE_KEYWORDS if key in keywords}
        general = {key: keywords.pop(key) for key in _KERAS_KEYWORDS if key in keywords}
        super().__init__(name=name, **{**general, "autocast": False})
        self.supports_jit = False
        prefix = f'layer "{self.name}": '
        _check_context(prefix)
        _start()
        tfra.drop_arguments(prefix, keywords)
        for key in keywords:
            if key in _INSTEAD_OF_STOCK:
                raise ValueError(
                    f"{prefix}in place of Keras's {key}, pass {_INSTEAD_OF_STOCK[key]}"
                )
            checks.choice(f"{prefix}a table argument", key, config.TABLE_KEYWORDS)
        if optimizer is not None and not isinstance(optimizer, SparseOptimizer):
            wanted = "one of mxrec's, such as mxrec.AdamOptimizer()"
            raise checks.refuse(f"{prefix}optimizer", wanted, optimizer)
        self.embedding_size = checks.integer(f"{prefix}embedding_size", embedding_size, 1, MOST_DIM)
        self.combiner = checks.choice(f"{prefix}combiner", combiner, COMBINERS)
        self.padding_id = check_id(f"{prefix}padding_id", padding_id)
        self.evict_on_save = checks.boolean(f"{prefix}evict_on_save", evict_on_save)

        given["dimension"] = embedding_size
        if device_vocabulary_size is not None:
            given["device_vocabulary_size"] = device_vocabulary_size
        if initializer is not None:
            given["initializer"] = config.to_initializer(prefix, initializer)
        table = _new_table(self.name, given) if table is None else _shared(prefix, table, given)
        # Saved files know the table by this attribute's name.
        self.rows = TableHolder.of(table)
        self.rows.join(self, optimizer)

    @property
    def params(self) -> StaticEmbTable:
        """The table."""
        return self.rows.table

    @property
    def compute_dtype(self) -> str:
        # A Sequential with no Input casts its input to this, which would round ids if a float.
        return "int64" if callers.asked_by(keras.Sequential, "build") else super().compute_dtype

    def build(self, input_shape: Any = None) -> None:
        """There is nothing to make: the table exists from the start, so that it can be filled."""

    def call(self, ids: Any, weights: Any = None, now: Any = None, training: Any = False) -> Any:
        """Looks up dense, ragged or sparse ids.

        Args:
          ids: int64 or int32.
          weights: for a layer that pools, numbers of the same kind and positions as `ids`.
          now: Unix seconds, of which the greatest is the lookup's time. Default: the wall clock.
          training: whether to count, admit and train.
        """
        holder, inner = self.rows, self.rows.inner
        _check_context(inner.about)
        if callers.inferring_shapes():
            ids, now = (None if each is None else tf.cast(each, tf.int64) for each in (ids, now))
        else:
            for model, inputs in _running_models():
                self._check_unconverted(model, inputs, ids)
                if model not in first_inputs and all(map(tf.is_tensor, tf.nest.flatten(inputs))):
                    first_inputs[model] = tf.nest.map_structure(tf.type_spec_from_value, inputs)
        if tf.is_tensor(now) and now.shape.rank != 0:
            now = tf.reduce_max(now)
        trainable = self.trainable and holder.trainable and not is_substituted()
        training = checks.boolean(f"{inner.about}training", False if training is None else training)
        with inner.scope("lookup"):
            reader = Reader(
                inner, training and trainable, now, self.padding_id, lambda _: holder.anchor.watch
            )

            def finish(rows: tf.Tensor) -> tf.Tensor:
                if trainable and not training:
                    rows = holder.anchor.watch_read_only(rows)
                return tf.cast(rows, self.compute_dtype)

            return tf.ragged.map_flat_values(finish, self.look_up(reader, ids, weights))

    def _check_unconverted(self, model: keras.Model, inputs: Any, ids: Any) -> None:
        """A Sequential casts rounded floats back to ids, and fills sparse ids with zeros."""
        first = model
        while isinstance(first, keras.Sequential):
            first = first.layers[0]
        if first is self and tf.is_tensor(inputs):
            filled = isinstance(inputs, tf.SparseTensor) and not isinstance(ids, tf.SparseTensor)
            if filled or "float" in model.input_dtype:
                raise ValueError(
                    f"{self.rows.inner.about}its ids reach it as "
                    f"{'a dense tensor' if filled else 'floats'}; start the outermost model with "
                    f'keras.Input(shape, dtype="int64"{", sparse=True" if filled else ""})'
                )

    def look_up(self, reader: Reader, ids: Any, weights: Any) -> Any:
        """The layer's result, in float32."""
        raise NotImplementedError

    def compute_output_spec(self, ids: Any, *_: Any, **__: Any) -> keras.KerasTensor:
        if not isinstance(ids, keras.KerasTensor) or ids.dtype not in ("int64", "int32"):
            wanted = 'int64 or int32, as from keras.Input(shape, dtype="int64")'
            raise checks.refuse(f"{self.rows.inner.about}ids", wanted, ids)
        return self.result_spec(ids)

    def result_spec(self, ids: keras.KerasTensor) -> keras.KerasTensor:
        return keras.KerasTensor(self.compute_output_shape(ids.shape), self.compute_dtype)

    def get_config(self) -> dict[str, Any]:
        inner = self.rows.inner
        if callers.in_module(*compat.LEGACY_H5_MODULES):
            raise ValueError(
                f"{inner.about}the legacy .h5 format would leave its rows behind; save to a "
                ".keras file, or call save_weights with a .weights.h5 file"
            )
        table = {"version": CONFIG_VERSION, "name": inner.spec.name}
        if not inner.spec.trainable:
            table["trainable"] = False
        if len(self.rows.users) > 1:
            table["shared"] = self.params.table_id
        return {
            **super().get_config(),
            **config.from_table(inner.spec),
            "embedding_size": self.embedding_size,
            "optimizer": config.from_optimizer(inner.about, self.rows.anchor.optimizer),
            "combiner": self.combiner,
            "padding_id": self.padding_id,
            "table": table,
            **({} if self.evict_on_save else {"evict_on_save": False}),
        }

    @classmethod
    def from_config(cls, saved: Mapping[str, Any]) -> TableLayer:
        """A layer with a new table, which it shares with the same layers of one copied model."""
        arguments = dict(saved)
        identity = arguments.pop("table")
        prefix = checks.about(identity.get("name"))
        if identity.get("version") != CONFIG_VERSION:
            raise ValueError(
                f"{prefix}its config has version {identity.get('version')!r}, and this mxrec "
                f"reads version {CONFIG_VERSION}; upgrade mxrec"
            )
        given = {key: arguments.pop(key) for key in config.TABLE_KEYWORDS if key in arguments}
        optimizer = config.to_optimizer(prefix, arguments.pop("optimizer", None))
        copies = callers.memo_of_copy() if "shared" in identity else {}
        key = identity.get("shared")
        if key not in copies:
            _start()
            given["initializer"] = config.to_initializer(prefix, given.get("initializer"))
            given["dimension"] = arguments["embedding_size"]
            given["trainable"] = identity.get("trainable", True)
            copies[key] = _new_table(identity["name"], given), optimizer
        table, optimizer = copies[key]
        return cls(**arguments, table=table, optimizer=optimizer)


_INSTEAD_OF_STOCK = {
    "input_dim": "device_vocabulary_size",
    "output_dim": "embedding_size",
    "mask_zero": "padding_id=0",
    "embeddings_initializer": "initializer",
}
_KERAS_KEYWORDS = ("trainable", "dtype", "autocast", "activity_regularizer")


def _start() -> None:
    if not state.is_started():
        lifecycle.init()


def _new_table(name: str, given: Mapping[str, Any]) -> StaticEmbTable:
    arguments = {"initializer": keras.initializers.RandomNormal()}
    arguments.update(configured_arguments(name, given))
    if "device_vocabulary_size" not in arguments:
        arguments = {"device_vocabulary_size": _DEFAULT_SIZE, "on_full": "error", **arguments}
    return unlisted_table(make_spec(name, arguments))


def _shared(prefix: str, table: StaticEmbTable, given: Mapping[str, Any]) -> StaticEmbTable:
    inner = inner_of(table, f"{prefix}table")
    if inner.graph is not None:
        raise ValueError(f"{prefix}table must be made eagerly, got {table} of a session's graph")
    own = {key: value for key, value in vars(inner.spec).items() if key != "name"}
    for key in differences(inner.spec, make_spec(table.name, {**own, **given})):
        what = "embedding_size" if key == "dimension" else key
        raise checks.refuse(f"{prefix}{what}", f"{own[key]!r}, like its table's", given[key])
    return table


def _check_context(prefix: str) -> None:
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError(
            f"{prefix}Keras layers need eager execution; in a session's graph, use "
            "mxrec.get_embedding_table and mxrec.embedding_lookup"
        )
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    if replicas > 1:
        raise RuntimeError(
            f"{prefix}a tf.distribute strategy with {replicas} replicas cannot use it; start one "
            "process for each with mpiexec, and use mxrec.keras.DistributedOptimizer"
        )
    if callers.in_module("tf_keras."):
        raise RuntimeError(f"{prefix}Keras 2 (tf_keras) cannot train it; build with Keras 3")
    if tf.executing_eagerly():
        return
    if compat.in_xla():
        raise RuntimeError(f"{prefix}XLA cannot compile its lookups; pass jit_compile=False")
    if not is_substituted() and callers.in_module(*compat.EXPORTING_MODULES):
        raise RuntimeError(prefix + EXPORT_ADVICE)


def _running_models() -> list[tuple[keras.Model, Any]]:
    """The models that are being called, with their inputs."""
    running = callers.calls(keras.Model, "__call__")
    return [(call["self"], call["args"][0]) for call in running if call.get("args")]
