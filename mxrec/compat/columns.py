"""TensorFlow's two private protocols for feature columns, behind one.

`input_layer` and `linear_model` use the first, whose methods begin with an underscore. Keras's
layers and the canned Estimators use the second, in which a state manager keeps a column's state.
"""

from __future__ import annotations

import abc
from typing import Any, Mapping, Sequence

import tensorflow.compat.v1 as tf
from tensorflow.python.feature_column import feature_column as v1
from tensorflow.python.feature_column import feature_column_v2 as v2
from tensorflow.python.feature_column import serialization, utils

CATEGORICAL = (v2.CategoricalColumn, v1._CategoricalColumn)
SEQUENCES = (v2.SequenceCategoricalColumn, v1._SequenceCategoricalColumn)
as_sequence = v2.SequenceCategoricalColumn
# It leaves out a dense tensor's -1 and "".
as_sparse = v2._to_sparse_input_and_drop_ignore_values
serialize = serialization.serialize_feature_column
deserialize = serialization.deserialize_feature_column

# AutoGraph converts the layers of `tf_keras`, and would go on into what they call.
_unconverted = tf.autograph.experimental.do_not_convert
_WEIGHTS = "embedding_weights"


def register(kind: Any) -> Any:
    """Lets layers make a class of columns from their configs."""
    serialization._FEATURE_COLUMNS.append(kind)
    return kind


def buckets_of(column: Any) -> int:
    return column.num_buckets if isinstance(column, v2.CategoricalColumn) else column._num_buckets


def columns_of(layer: Any) -> Sequence[Any]:
    """Those of one of TensorFlow's layers, which calls them all on the same features."""
    return getattr(layer, "_feature_columns", ())


class Features:
    """One call's features, and what columns have made of them."""

    def __init__(self, cache: Any, state_manager: Any = None) -> None:
        self._cache, self._is_v1 = cache, isinstance(cache, v1._LazyBuilder)
        self._state = () if self._is_v1 else (state_manager,)

    @property
    def results(self) -> dict[Any, Any]:
        """For mxrec's own use. It starts empty, and lasts as long as the call."""
        return vars(self._cache).setdefault("mxrec_results", {})

    def get(self, key: Any) -> Any:
        """A feature by its name, with at least two axes, or what a column transforms it into."""
        return self._cache.get(key, *self._state)

    def ids_and_weights(self, column: Any) -> tuple[tf.SparseTensor, tf.SparseTensor | None]:
        method = column._get_sparse_tensors if self._is_v1 else column.get_sparse_tensors
        return method(self._cache, *self._state)


class Place(abc.ABC):
    """Where a column is used, and TensorFlow's own would make its matrix.

    Attributes:
      layer: the Keras layer that uses it, if any does.
    """

    layer: Any = None

    @abc.abstractmethod
    def variable(self, shape: list[int], trainable: bool) -> Any:
        """One of zeros, made or reused as that matrix would be. It may be partitioned."""

    def keep(self, table: Any) -> None:  # noqa: B027
        """Shows a table to the object checkpoints of the layer."""


class _InScope(Place):
    def __init__(self, collections: Any, trainable: bool | None) -> None:
        self._collections, self._trainable = collections, trainable

    def variable(self, shape: list[int], trainable: bool) -> Any:
        return tf.get_variable(
            _WEIGHTS,
            shape,
            tf.float32,
            tf.zeros_initializer(),
            trainable=trainable and self._trainable,
            collections=list({tf.GraphKeys.GLOBAL_VARIABLES, *(self._collections or ())}),
        )


class _InLayer(Place):
    def __init__(self, column: Any, state_manager: Any) -> None:
        self._column, self._state_manager = column, state_manager
        self.layer = getattr(state_manager, "_layer", None)

    def variable(self, shape: list[int], trainable: bool) -> Any:
        return self._state_manager.create_variable(
            self._column,
            name=_WEIGHTS,
            shape=shape,
            dtype=tf.float32,
            trainable=trainable,
            use_resource=True,
            initializer=tf.zeros_initializer(),
        )

    def keep(self, table: Any) -> None:
        self._state_manager.add_resource(self._column, "table", table)


class _Column:
    """What both kinds of columns have in both protocols. A subclass gives the public names."""

    name: Any
    parse_example_spec: Any
    get_config: Any
    from_config: Any

    @abc.abstractmethod
    def transform(self, features: Features) -> Any:
        pass

    @property
    def _parse_example_spec(self) -> Any:
        return self.parse_example_spec

    @_unconverted
    def transform_feature(self, transformation_cache: Any, state_manager: Any) -> Any:
        return self.transform(Features(transformation_cache, state_manager))

    def _transform_feature(self, inputs: Any) -> Any:
        return self.transform(Features(inputs))

    def _get_config(self) -> Any:
        return self.get_config()

    @classmethod
    def _from_config(cls, *arguments: Any, **keywords: Any) -> Any:
        return cls.from_config(*arguments, **keywords)


class CategoricalColumn(_Column, v2.CategoricalColumn, v1._CategoricalColumn):
    """A column whose `transform` gives sparse ids."""

    _is_v2_column = True

    @property
    def _num_buckets(self) -> int:
        return self.num_buckets

    @_unconverted
    def get_sparse_tensors(self, transformation_cache: Any, state_manager: Any) -> Any:
        return self.IdWeightPair(transformation_cache.get(self, state_manager), None)

    def _get_sparse_tensors(self, inputs: Any, *_: Any, **__: Any) -> Any:
        return self.IdWeightPair(inputs.get(self), None)


class DenseColumn(
    _Column, v2.DenseColumn, v2.SequenceDenseColumn, v1._DenseColumn, v1._SequenceDenseColumn
):
    """A column that looks up the ids of its `categorical_column` in a table."""

    categorical_column: Any

    @abc.abstractmethod
    def make_table(self, place: Place) -> Any:
        pass

    @abc.abstractmethod
    def look_up(
        self, features: Features, tables: Mapping[Any, Any], training: Any, as_sequence: bool
    ) -> tf.Tensor:
        """`tables` has what `make_table` gave this column, and the others of the same call."""

    @property
    def scope_name(self) -> str:
        """That of its variable scope in `input_layer`."""
        return self.name

    @property
    def parents(self) -> list[Any]:
        return [self.categorical_column]

    @property
    def parse_example_spec(self) -> Any:
        column = self.categorical_column
        is_v2 = isinstance(column, v2.CategoricalColumn)
        return column.parse_example_spec if is_v2 else column._parse_example_spec

    def transform(self, features: Features) -> Any:
        return features.get(self.categorical_column)

    @property
    def _is_v2_column(self) -> bool:
        return v2.is_feature_column_v2([self.categorical_column])

    @property
    def _var_scope_name(self) -> str:
        return self.scope_name

    @property
    def _variable_shape(self) -> tf.TensorShape:
        return self.variable_shape

    @_unconverted
    def create_state(self, state_manager: Any) -> None:
        _tables_of(state_manager)[self] = self.make_table(_InLayer(self, state_manager))

    @_unconverted
    def get_dense_tensor(
        self, transformation_cache: Any, state_manager: Any, training: Any = None
    ) -> tf.Tensor:
        features = Features(transformation_cache, state_manager)
        return self.look_up(features, self._in_layer(state_manager), training, False)

    @_unconverted
    def get_sequence_dense_tensor(
        self, transformation_cache: Any, state_manager: Any, training: Any = None
    ) -> Any:
        features = Features(transformation_cache, state_manager)
        rows = self.look_up(features, self._in_layer(state_manager), training, True)
        return self._with_lengths(features, rows)

    def _get_dense_tensor(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> tf.Tensor:
        table = self.make_table(_InScope(weight_collections, trainable))
        return self.look_up(Features(inputs), {self: table}, None, False)

    def _get_sequence_dense_tensor(
        self, inputs: Any, weight_collections: Any = None, trainable: Any = None
    ) -> Any:
        table = self.make_table(_InScope(weight_collections, trainable))
        features = Features(inputs)
        return self._with_lengths(features, self.look_up(features, {self: table}, None, True))

    def _in_layer(self, state_manager: Any) -> dict[Any, Any]:
        tables = _tables_of(state_manager)
        if self not in tables:
            raise ValueError(f'column "{self.name}": it has no table; call its create_state first')
        is_stock = columns_of(getattr(state_manager, "_layer", None))
        return tables if is_stock else {self: tables[self]}

    def _with_lengths(self, features: Features, rows: tf.Tensor) -> Any:
        ids, _ = features.ids_and_weights(self.categorical_column)
        return self.TensorSequenceLengthPair(rows, utils.sequence_length_from_sparse_tensor(ids))


def _tables_of(state_manager: Any) -> dict[Any, Any]:
    return vars(state_manager).setdefault("mxrec_tables", {})
