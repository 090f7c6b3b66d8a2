"""What all the embedding layers share: their table, their config and the way they read."""

from __future__ import annotations

from typing import Any, Mapping

from mxrec.compat.keras import versions
from mxrec.compat.keras.versions import IS_KERAS_3, keras
from mxrec.config import checks
from mxrec.config.table_spec import MOST_DIM
from mxrec.embedding.lookup.pooled import COMBINERS
from mxrec.embedding.lookup.reader import Query, Reader, check_id
from mxrec.embedding.optimizers.base import SparseOptimizer
from mxrec.embedding.table.table import StaticEmbTable
from mxrec.keras import config, reading, running, tables, tfra
from mxrec.keras.holder import TableHolder
from mxrec.keras.penalty import regularize

CONFIG_VERSION = 1

_INSTEAD_OF_STOCK = {"input_dim": "device_vocabulary_size", "output_dim": "embedding_size"}
_KERAS_KEYWORDS = ("trainable", "dtype", "autocast", "activity_regularizer")


class TableLayer(keras.layers.Layer):
    """A layer on one table. `Embedding` describes the arguments; a subclass gives `query`."""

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
        mask_zero: bool = False,
        mask_padding: bool = False,
        embeddings_initializer: Any = None,
        keras_seed: bool = True,
        embeddings_regularizer: Any = None,
        **table_arguments: Any,
    ) -> None:
        keywords = table_arguments
        given = {key: keywords.pop(key) for key in config.TABLE_KEYWORDS if key in keywords}
        general = {key: keywords.pop(key) for key in _KERAS_KEYWORDS if key in keywords}
        super().__init__(name=name, **{**general, "autocast": False})
        self.supports_jit = False
        prefix = f'layer "{self.name}": '
        tables.start()
        running.install()
        reading.check_context(prefix)
        tfra.drop_arguments(prefix, keywords)
        for key in keywords:
            if key in _INSTEAD_OF_STOCK:
                raise ValueError(
                    f"{prefix}in place of Keras's {key}, pass {_INSTEAD_OF_STOCK[key]}"
                )
            checks.choice(f"{prefix}a table argument", key, config.TABLE_KEYWORDS)
        _check_optimizer(prefix, optimizer)
        self.embedding_size = checks.integer(f"{prefix}embedding_size", embedding_size, 1, MOST_DIM)
        self.combiner = checks.choice(f"{prefix}combiner", combiner, COMBINERS)
        self.padding_id, self.mask_padding = _padding(prefix, padding_id, mask_zero, mask_padding)
        self.evict_on_save = checks.boolean(f"{prefix}evict_on_save", evict_on_save)

        given["dimension"] = embedding_size
        if device_vocabulary_size is not None:
            given["device_vocabulary_size"] = device_vocabulary_size
        if embeddings_initializer is not None and initializer is not None:
            raise ValueError(f"{prefix}pass initializer or embeddings_initializer, not both")
        initializer = embeddings_initializer if initializer is None else initializer
        if initializer is not None:
            given["initializer"] = config.to_initializer(prefix, initializer)
        is_new = table is None
        seeded = checks.boolean(f"{prefix}keras_seed", keras_seed)
        if table is not None:
            table = tables.shared_table(prefix, table, given)
        else:
            seeding = tables.new_seeding(self.name, given, seeded, name is not None)
            table = tables.new_table(self.name, given, seeding)
        # Saved files know the table by this attribute's name.
        self.rows = TableHolder.of(table)
        self.rows.join(self, optimizer)
        if is_new:
            self.rows.is_sized = device_vocabulary_size is not None
            self.rows.is_named = name is not None
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        if self.embeddings_regularizer is not None:
            regularize(self.rows, self.embeddings_regularizer)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "optimizer":  # Keras would track it, as a part of the model's checkpoints.
            proxy = self.rows.proxy
            _check_optimizer(proxy.table.about, value)
            proxy.ownership.starts_anew |= value is not proxy.optimizer
            proxy.optimizer = value
        else:
            super().__setattr__(name, value)

    @property
    def params(self) -> StaticEmbTable:
        """The table."""
        return self.rows.table

    @property
    def optimizer(self) -> SparseOptimizer | None:
        """The rows' own optimizer, if any. One that is assigned starts at the next `compile`."""
        return self.rows.proxy.optimizer

    @property
    def mask_zero(self) -> bool:
        return self.mask_padding and self.padding_id == 0

    def build(self, input_shape: Any = None) -> None:
        """There is nothing to make: the table exists from the start, so that it can be filled."""
        self.built = True

    @versions.unconverted
    def call(
        self,
        ids: Any,
        weights: Any = None,
        now: Any = None,
        training: Any = None,
        count: bool = True,
    ) -> Any:
        """Looks up dense, ragged or sparse ids.

        Args:
          ids: int64, int32 or strings.
          weights: for a layer that pools, numbers of the same kind and positions as `ids`.
          now: Unix seconds, of which the greatest is the lookup's time. Default: the wall clock.
          training: whether to count, admit and train. By default, only in a model's training step.
          count: with False, a training lookup trains the rows that exist, and neither counts,
            admits nor refreshes an id.
        """
        if isinstance(now, reading.Found):
            return now.rows
        return reading.read([reading.Feature(self, ids, weights, count)], now, training)[0]

    def query(self, reader: Reader, ids: Any, weights: Any) -> Query:
        """The lookup that gives the layer's result, in float32."""
        raise NotImplementedError

    def compute_mask(self, ids: Any, previous_mask: Any = None) -> Any:
        return None

    def compute_output_spec(self, ids: Any, *_: Any, **__: Any) -> Any:
        if not isinstance(ids, keras.KerasTensor) or ids.dtype not in ("int64", "int32", "string"):
            raise checks.refuse(f"{self.rows.inner.about}ids", reading.WANTED_IDS, ids)
        return self.result_spec(ids)

    def result_spec(self, ids: Any) -> Any:
        return keras.KerasTensor(self.compute_output_shape(ids.shape), self.compute_dtype)

    if not IS_KERAS_3:  # Keras 3 copies and pickles a layer through a file.

        def __reduce__(self) -> Any:
            return _rebuilt, (type(self), self.get_config(), self.get_weights())

    def get_config(self) -> dict[str, Any]:
        holder, inner = self.rows, self.rows.inner
        regularizer = self.embeddings_regularizer
        regularizer = regularizer and keras.regularizers.serialize(regularizer)
        table = {"version": CONFIG_VERSION, "name": inner.spec.name, "named": holder.is_named}
        table["seeding"] = list(inner.seeding)
        if not inner.spec.trainable:
            table["trainable"] = False
        if holder.is_sized:
            table["sized"] = True
        if len(holder.users) > 1 or holder.collections + versions.is_in_functional_model(self) > 1:
            table["shared"] = self.params.table_id
        return {
            **super().get_config(),
            **config.from_table(inner.spec),
            "embedding_size": self.embedding_size,
            "optimizer": config.from_optimizer(inner.about, self.optimizer),
            "combiner": self.combiner,
            "padding_id": self.padding_id,
            "table": table,
            **({} if self.evict_on_save else {"evict_on_save": False}),
            **({"mask_padding": True} if self.mask_padding else {}),
            **({"embeddings_regularizer": regularizer} if regularizer else {}),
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
        with config.one_copy() as of_model:
            copies, key = of_model if "shared" in identity else {}, identity.get("shared")
            if key not in copies:
                tables.start()
                given["initializer"] = config.to_initializer(prefix, given.get("initializer"))
                given["dimension"] = arguments["embedding_size"]
                given["trainable"] = identity.get("trainable", True)
                copies[key] = tables.copied_table(identity, given), optimizer
        table, optimizer = copies[key]
        layer = cls._on_table(table, {**arguments, "optimizer": optimizer})
        layer.rows.is_sized = identity.get("sized", False)
        layer.rows.is_named = identity.get("named", not config.AUTOMATIC_NAME.fullmatch(table.name))
        return layer

    @classmethod
    def _on_table(cls, table: StaticEmbTable, arguments: Mapping[str, Any]) -> TableLayer:
        """A layer from what is left of its config once its table has been made."""
        return cls(**arguments, table=table)


def _rebuilt(kind: type[TableLayer], saved: Mapping[str, Any], weights: list[Any]) -> TableLayer:
    layer = kind.from_config(saved)
    layer.set_weights(weights)
    return layer


def _check_optimizer(prefix: str, optimizer: Any) -> SparseOptimizer | None:
    if optimizer is not None and not isinstance(optimizer, SparseOptimizer):
        wanted = "one of mxrec's, such as mxrec.AdamOptimizer(), or None to follow the model's"
        raise checks.refuse(f"{prefix}optimizer", wanted, optimizer)
    return optimizer


def _padding(prefix: str, padding_id: Any, zero: Any, mask: Any) -> tuple[int | None, bool]:
    """The padding id, and whether it is masked."""
    padding_id = check_id(f"{prefix}padding_id", padding_id)
    mask = checks.boolean(f"{prefix}mask_padding", mask)
    if checks.boolean(f"{prefix}mask_zero", zero):
        if padding_id not in (None, 0):
            raise ValueError(
                f"{prefix}mask_zero makes 0 the padding, got padding_id={padding_id}; pass "
                "mask_padding=True to mask that id"
            )
        return 0, True
    if mask and padding_id is None:
        raise ValueError(f"{prefix}mask_padding needs a padding_id")
    return padding_id, mask
