"""A read-only table in stock ops: a perfect hash and gathers.

Its arrays are variables, so they go into the variables file and not the graph, which is capped at
2 GB. Unlike a hash table, they need no initializer and no second copy when the model is loaded.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, List

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.config import checks
from mxrec.embedding.lookup.reader import Read, Search, clip_rows
from mxrec.embedding.table.table import InnerTable
from mxrec.runtime import native
from mxrec.runtime.ascend.session_options import host_config
from mxrec.serving import index, scan
from mxrec.serving.layouts import Arrays, Layout, Source

# Given a type, a shape whose first axis has no fixed length, and a name, gives a variable.
Make = Callable[[tf.DType, List[Any], str], Any]

_RUN_BYTES = 2**26
# For each row, while the directory is built.
_INDEX_BYTES = 22


def shift(values: tf.Tensor, bits: int) -> tf.Tensor:
    shifted = tf.bitwise.right_shift(tf.cast(values, tf.uint64), tf.cast(bits, tf.uint64))
    return tf.cast(shifted, tf.int64)


def take(array: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`array[places]`. On a CPU this op waits less for scattered memory than `tf.gather` does."""
    return tf.gather_nd(array, tf.expand_dims(places, 1))


def find(ids: tf.Tensor, directory: tf.Tensor, id_in: Callable[[tf.Tensor], Any]) -> tf.Tensor:
    """The slot of each id, or the default row's. `id_in` gives the ids that some slots hold."""
    slots = index.locate(ids, directory[0], directory[1], lambda at: take(directory, at), shift)
    return compat.where(tf.equal(id_in(slots), ids), slots, directory[2])


class FrozenTable:
    """One table of an export.

    Attributes:
      variables: by part, as `values` fills them.
    """

    def __init__(self, table: InnerTable, quantize: str | None, make: Make) -> None:
        spec = table.spec
        self.layout = Layout(spec.name, spec.dimension, spec.default_value, quantize)
        self._max_norm, self._folder = spec.max_norm, table.scratch_folder
        self.variables = {
            part: make(tf.as_dtype(dtype), [None, *rest], self.layout.variable(part))
            for part, (dtype, *rest) in self._parts().items()
        }

    def _parts(self) -> dict[str, tuple[Any, ...]]:
        """Each variable's type, and its shape but for the first axis."""
        columns = {column.name: (column.dtype, column.width) for column in self.layout.columns}
        return {"directory": (np.int64,), "ids": (np.int64,), **columns}

    def values(self, source: Source, count: int, saved_as: str) -> Arrays:
        """`saved_as` is the base name of the save that has just these `count` rows, or empty."""
        if self._folder:
            row_bytes = _INDEX_BYTES
            advice = f"an export holds an index of its {count:,} rows in memory; "
        else:
            row_bytes = _INDEX_BYTES + 8 * self.layout.line_words
            advice = f"an export holds its {count:,} rows in memory; quantize them, or "
        about = checks.about(self.layout.name)
        native.require_memory(count * row_bytes, f"{about}{advice}export on a larger host")
        return self._arranged(source, saved_as)

    def _arranged(self, source: Source, saved_as: str) -> Arrays:
        return self.layout.plain(source, self._folder)

    def _gather(self, ids: tf.Tensor, left_out: tf.Tensor | None) -> tuple[list[Any], tf.Tensor]:
        """The ids' columns, which are zeros for those left out, and which are the default row."""
        stored = {part: variable.read_value() for part, variable in self.variables.items()}
        size = stored["directory"][2]
        slots = find(ids, stored["directory"], lambda at: take(stored["ids"], at))
        if left_out is not None:
            slots = compat.where(left_out, size + 1, slots)
        columns = [take(stored[column.name], slots) for column in self.layout.columns]
        return columns, tf.equal(slots, size)

    def _all_rows(self) -> list[scan.Rows]:
        """Each row once, as of one moment."""
        stored = {part: variable.read_value() for part, variable in self.variables.items()}

        def scores(queries: tf.Tensor, *ends: tf.Tensor) -> tf.Tensor:
            columns = [
                scan.rows_between(stored[c.name], c.width, *ends) for c in self.layout.columns
            ]
            return self._scores(queries, columns)

        first, size = tf.constant(0, tf.int64), stored["directory"][2]
        return [scan.Rows(first, size, scores, lambda at: tf.gather(stored["ids"], at))]

    def read(self, read: Read | Search) -> Any:
        """The result of a search, or of a read that is not training."""
        if isinstance(read, Search):
            return scan.top_k(self._all_rows(), read.queries, read.k)
        left_out = None if read.counts is None else read.counts <= 0
        if read.padding_id is not None:
            is_padding = tf.equal(read.ids, read.padding_id)
            left_out = is_padding if left_out is None else left_out | is_padding
        rows = self._rows(*self._gather(read.ids, left_out))
        if read.weights is not None:
            rows = rows * read.weights[:, None]
        if read.splits is None:
            return rows
        bags = tf.ragged.row_splits_to_segment_ids(read.splits)
        return tf.unsorted_segment_sum(rows, bags, tf.size(read.splits) - 1)

    def _scores(self, queries: tf.Tensor, columns: list[tf.Tensor]) -> tf.Tensor:
        return tf.matmul(queries, self._rows(columns), transpose_b=True)

    def _rows(self, columns: list[tf.Tensor], is_default: tf.Tensor | None = None) -> tf.Tensor:
        rows = self._decode(columns, is_default)
        return rows if self._max_norm is None else clip_rows(rows, self._max_norm)

    def _decode(self, columns: list[tf.Tensor], is_default: tf.Tensor | None) -> tf.Tensor:
        layout = self.layout
        if layout.quantize == "int8":
            return tf.cast(columns[1], tf.float32) * columns[0][:, :1] + columns[0][:, 1:]
        if layout.quantize is None:
            return columns[0]
        rows = tf.cast(tf.bitcast(columns[0], tf.bfloat16), tf.float32)
        default = np.full((1, layout.dim), layout.default_value, np.float32)
        if is_default is None or np.array_equal(layout.decode(layout.encode(default)), default):
            return rows
        return compat.where(is_default[:, None], default, rows)


def fed_variable(
    dtype: tf.DType, shape: Any, name: str, use_resource: bool = True, **options: Any
) -> Any:
    """A variable of a session's graph, for `fill` to give its value."""
    value = tf.placeholder(dtype, shape, f"{name}_value")
    return tf.Variable(
        value, False, name=name, use_resource=use_resource, shape=value.shape, **options
    )


def fill(sess: tf.Session, values: Iterable[tuple[Any, np.ndarray]]) -> None:
    """Initializes fed variables. Small ones share a run, as each run prunes the whole graph."""
    initializers: list[tf.Operation] = []
    feeds, size = {}, 0
    for variable, value in values:
        initializers.append(variable.initializer)
        feeds[variable.initializer.inputs[1]] = value
        size += np.asarray(value).nbytes
        if size > _RUN_BYTES:
            sess.run(initializers, feeds)
            initializers, feeds, size = [], {}, 0
    sess.run(initializers, feeds)


def release_fed_arrays() -> None:
    """TensorFlow holds on to the arrays of a closed session until some session next runs."""
    with tf.Graph().as_default(), tf.Session(config=host_config()) as sess:
        sess.run(tf.no_op())
