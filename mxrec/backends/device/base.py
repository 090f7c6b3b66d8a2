"""What the two kinds of shard that keep rows on a device have in common."""

from __future__ import annotations

import abc
import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.batches import batch_inputs
from mxrec.backends.device import pooling, version_tags
from mxrec.backends.device.contents import Mover
from mxrec.backends.device.matrix import Matrices, Matrix, Site
from mxrec.backends.index import IndexedShard, best_from
from mxrec.backends.interface import Best, Change, Request, Rule, Watch
from mxrec.config.table_spec import STATS, ShardSpec
from mxrec.runtime import scopes
from mxrec.runtime.native import ops, optional_input, shaped

_INIT_AGAIN = "on Ascend, running the init op again would wipe its rows; run it once a session"
# A search copies the rows in pieces of this many numbers, or in so many pieces.
_SEARCHED_FLOATS, _MOST_SEARCHED_PIECES = 2**22, 16


class DeviceContext(NamedTuple):
    """The context of a lookup that the host has made in the step."""

    index: tf.Tensor  # The core's context, which is for a gradient of `size` rows.
    size: Any
    inverse: tf.Tensor | None  # Each id's row among those. With None, each id has its own.
    bags: tf.Tensor | None  # Each id's bag, if the result is pooled.
    result: tf.Tensor
    located: version_tags.Located | None = (
        None  # Where those rows are, if the lookup has found out.
    )


class ShardOnDevice(IndexedShard):
    """Each action is a host op that gives row numbers, and then stock ops on the device.

    On Ascend, where each new shape is compiled, what the host gives for a static number of ids is
    padded to a static shape.
    """

    def __init__(
        self, spec: ShardSpec, site: Site, store: str, after: Sequence[tf.Operation] = ()
    ) -> None:
        if spec.storage_dtype != "float32":
            raise ValueError(
                f"{spec.about}the device back end cannot store rows as {spec.storage_dtype}; leave "
                'storage_dtype out, or set backend = "native"'
            )
        top = dataclasses.replace(spec, capacity=spec.top_capacity, weights=None)
        self.site = site
        self.matrices = Matrices(top, site)
        self._mover = Mover(top, self.matrices)
        self._allocated_at_init: set[Matrix] = set()
        with scopes.host():
            ready: list[tf.Operation] = []
            for matrix in [] if site.on_ascend else self._needed_from_init():
                with tf.control_dependencies(ready):
                    ready.append(matrix.allocate())
            super().__init__(spec, store, [*ready, *after])
            if site.on_ascend:
                with tf.control_dependencies([self._index.initializer]):
                    size = self.stats()[STATS.index("size")]
                self._is_empty = tf.Assert(tf.equal(size, 0), [spec.about + _INIT_AGAIN])
                self.allocations(self._needed_from_init())
            self._finish_init(spec)
        if site.on_ascend:  # There the plain init op refuses a table with rows already.
            self.strict_initializer = self.initializer

    def lookup(self, request: Request, watch: Watch) -> tf.Tensor:
        ids = request.ids.shape.num_elements()
        with scopes.host():
            bags = None if request.splits is None else pooling.bags_of(request.ids, request.splits)
            inputs = [self.handle(), *batch_inputs(request), int(self.pads(ids))]
            if request.training and request.counted:
                inputs += [optional_input(request.now), optional_input(request.wall_clock)]
            with tf.control_dependencies([] if bags is None else [bags]):  # Bad splits stop it.
                found = self._locate(inputs, request)
        context = self._train(found, ids) if request.training else None
        result = self._read(found, ids) if context is None else context.result
        if bags is not None:
            result = pooling.sum_bags(result, bags, request.splits, self.site)
        if context is None:
            return result
        return watch(result, context._replace(bags=bags, result=result))

    @abc.abstractmethod
    def update(self, rule: Rule, change: Change) -> tf.Operation:
        """This shard's part of `StoreSet.update`."""

    def pads(self, count: int | None) -> bool:
        return self.site.on_ascend and count is not None

    def allocations(self, matrices: Sequence[Matrix], at_init: bool = False) -> list[tf.Operation]:
        """What an update must run first, which is nothing if the init op is given the work.

        It always is on Ascend. Elsewhere it is only if `at_init`, and the init op has not run yet.
        """
        if not self.site.on_ascend and not (at_init and self._init_is_open()):
            return [self.matrices.allocations[matrix] for matrix in matrices]
        for matrix in matrices:
            if matrix in self._allocated_at_init:
                continue
            self._allocated_at_init.add(matrix)
            if self.site.on_ascend:
                with tf.init_scope(), tf.control_dependencies([self._is_empty]):
                    compat.add_control_input(self._init, matrix.allocate())
            else:
                compat.add_control_input(self._init, self.matrices.allocations[matrix])
        return []

    def _search_pieces(
        self, read: Callable[..., tf.Tensor], columns: Sequence[tf.Tensor], search: Sequence[Any]
    ) -> list[Best]:
        """Brings the device's rows to the host's kernel, one piece after another.

        Args:
          read: gives a piece's rows, from its part of each column but the first.
          columns: the rows' ids, and vectors that say where the rows are.
          search: the arguments of `top_k`.
        """
        floats = self.spec.top_capacity * self.spec.dim
        count = min(-(-floats // _SEARCHED_FLOATS), _MOST_SEARCHED_PIECES)
        sizes = (tf.size(columns[0]) + np.arange(count, dtype=np.int32)) // count
        found: list[Best] = []
        for ids, *places in zip(*(tf.split(shaped(c, [None]), sizes, num=count) for c in columns)):
            with tf.control_dependencies(found[-1] if found else []):
                found.append(best_from(ops.mxrec_search_matrix(ids, read(*places), *search)))
        return found

    def _needed_from_init(self) -> list[Matrix]:
        """The rows come first, so that a table that is too large is refused for their bytes."""
        return [self.matrices.rows]

    @abc.abstractmethod
    def _locate(self, inputs: Sequence[Any], request: Request) -> Any:
        """The outputs of the host's op of a lookup."""

    @abc.abstractmethod
    def _read(self, found: Any, ids: int | None) -> tf.Tensor:
        """The row of each id that the host has located. `ids` is their number, if it is static."""

    @abc.abstractmethod
    def _train(self, found: Any, ids: int | None) -> DeviceContext:
        """The context of a training lookup, whose result has the row of each id."""
