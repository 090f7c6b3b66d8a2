"""What all optimizers do with their rule."""

from __future__ import annotations

import dataclasses
import logging
import re
from typing import Any, Callable, Iterable, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.interface import Rule
from mxrec.config import checks
from mxrec.embedding.lookup.embeddings import get_sparse_embedding, source_of
from mxrec.embedding.optimizers import claims, gradients, trials
from mxrec.embedding.optimizers.hyperparameters import Range
from mxrec.embedding.optimizers.rules import SLOTS
from mxrec.embedding.table.sets import update_tables
from mxrec.embedding.table.table import InnerTable, StaticEmbTable
from mxrec.runtime import scopes
from mxrec.runtime.ascend.loops import before_copies
from mxrec.sharding.servers.placement import update_variable

_LOG = logging.getLogger("mxrec")

# For each of TensorFlow's optimizers that has a kernel, our class with the same arguments.
TWINS: dict[type, type[SparseOptimizer]] = {}


class SparseOptimizer(tf.train.Optimizer):
    """Applies a `Rule` to the rows that lookups read, and to ordinary variables.

    The rate is kept in `_lr`, which scripts may reassign before `apply_gradients`.
    """

    # Whether the rule needs `t`, for which an ordinary variable gets one more slot.
    _timed = False

    def __init_subclass__(cls, stock: type | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if stock is not None:
            TWINS[stock] = cls

    def __init__(
        self,
        rule: Rule,
        numbers: Mapping[str, tuple[Any, Range]],
        use_locking: bool,
        name: str,
        accumulation_steps: int,
    ) -> None:
        """`numbers` has the rule's hyperparameters in order, `learning_rate` first."""
        super().__init__(checks.boolean("use_locking", use_locking), _check_name(name))
        runs = checks.integer(f"{name}: accumulation_steps", accumulation_steps, 1, 2**24)
        self._rule = dataclasses.replace(rule, runs=runs)
        self._slot_variable_names: dict[str, str | None] = {}
        self._ranges = {key: allowed for key, (_, allowed) in numbers.items()}
        self._numbers = {key: self._check(key, value) for key, (value, _) in numbers.items()}
        self._lr = self._numbers.pop("learning_rate")
        self._settings: dict[str, Any] = {}  # The arguments that are no hyperparameters.

    def get_config(self) -> dict[str, Any]:
        """The arguments that make an optimizer that updates rows as this one does."""
        numbers = {"learning_rate": self._check("learning_rate", self._lr), **self._numbers}
        settings = {**self._settings, "accumulation_steps": self._rule.runs}
        return {**numbers, **settings, "name": self.get_name()}

    @property
    def rule(self) -> Rule:
        """For the rest of the package."""
        return self._rule

    def _check(self, key: str, value: Any) -> Any:
        return self._ranges[key].check(f"{self.get_name()}: {key}", value, key == "learning_rate")

    def compute_gradients(
        self, loss: Any, var_list: Any = None, *args: Any, **kwargs: Any
    ) -> list[tuple[Any, Any]]:
        """As in TensorFlow, for `get_sparse_embedding()` and the trainable variables by default."""
        if var_list is None and not callable(loss):
            with loss.graph.as_default():
                var_list = get_sparse_embedding() + tf.trainable_variables()
        for item in tf.nest.flatten(var_list):
            if isinstance(item, StaticEmbTable):
                wanted = "variables and the tensors of mxrec.get_sparse_embedding(tables)"
                raise checks.refuse(f"{self.get_name()}: var_list", wanted, item)
        return super().compute_gradients(loss, var_list, *args, **kwargs)

    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        global_step: Any = None,
        name: str | None = None,
    ) -> tf.Operation | None:
        """One op that takes one step for each id, and for each ordinary variable.

        Args:
          grads_and_vars: pairs of a gradient and a tensor from `get_sparse_embedding()` or a
            variable. Gradients are dense or `IndexedSlices`; those that are None are skipped.
          global_step: a variable to add 1 to after each run, also one that only accumulates.
          name: the op's name; by default the optimizer's.
        """
        if trials.is_rehearsing():
            return trials.note_rehearsed(grads_and_vars)
        name = self.get_name() if name is None else _check_name(name)
        if global_step is not None and not isinstance(global_step, compat.Variable):
            raise checks.refuse(f"{name}: global_step", "a variable", global_step)
        self._check("learning_rate", self._lr)
        pairs = _check_pairs(name, grads_and_vars)

        rows, others = gradients.split(pairs)
        targets = [target for _, target in pairs]
        with tf.name_scope(name, values=targets) as scope, scopes.full_precision():
            tables = gradients.by_table(name, rows)
            variables: dict[int, tuple[Any, list[tf.Tensor]]] = {}
            for gradient, target in others:
                if gradient is not None:
                    terms = variables.setdefault(id(target), (target, []))[1]
                    terms.append(gradients.dense(name, gradient, target))
            for table in tables:
                claims.check(table, self, self._rule)

            with claims.claiming(tables, self):
                updates = update_tables(self._rule, self.numbers, tables) if tables else []
            claims.excuse(gradients.table_of(embedding) for _, embedding in rows)
            # A gradient may read any variable, so none changes until all gradients are there.
            ready = [gradient for _, terms in variables.values() for gradient in terms]
            ready += [gradient for entries in tables.values() for _, gradient in entries]
            with tf.control_dependencies([tf.group(ready)] if variables else []):
                for variable, terms in variables.values():
                    updates.append(
                        update_variable(variable, tf.add_n(terms), self._update_variable)
                    )
            if global_step is not None:
                with tf.control_dependencies(before_copies(filter(None, updates))):
                    updates.append(tf.assign_add(global_step, 1))
            if tf.executing_eagerly():
                return None
            update = tf.group(updates, name=scope)
        update.graph.add_to_collection(tf.GraphKeys.TRAIN_OP, update)
        return update

    def numbers(self, steps: Callable[[], tf.Tensor]) -> list[Any]:
        """For the rest of the package: the rule's hyperparameters, for `update_tables`."""
        values = self._resolved(steps)
        for (key, allowed), value in zip(self._ranges.items(), values):
            allowed.check_for_rows(f"{self.get_name()}: {key}", value)
        return values

    def _resolved(self, steps: Callable[[], tf.Tensor]) -> list[Any]:
        numbers = {"learning_rate": self._check("learning_rate", self._lr), **self._numbers}
        return [
            self._ranges[key].resolve(f"{self.get_name()}: {key}", value, steps)
            for key, value in numbers.items()
        ]

    def check_table(self, table: InnerTable) -> None:
        """For the rest of the package: raises unless this optimizer may train the table."""
        claims.check_rule(table, self.get_name(), self._rule)

    def _update_variable(self, variable: Any, gradient: tf.Tensor) -> tf.Operation | None:
        """The rule on every row of a variable, whose last axis counts as the row."""
        rule, dtype = self._rule, variable.dtype.base_dtype
        shape = variable.shape.as_list()
        shapes = [shape] * len(rule.vectors) + [[*shape[:-1], 1]] * len(rule.scalars)
        slots = [
            self._slot(variable, name, first, slot_shape, dtype)
            for name, first, slot_shape in zip(
                SLOTS[rule.name], rule.vectors + rule.scalars, shapes
            )
        ]
        counted = self._timed or compat.is_schedule(self._lr)
        counter = [self._slot(variable, "step", 0, [], tf.int64)] if counted else []
        steps = counter[0].read_value() if counted else tf.zeros([], tf.int64)

        def as_rows(tensor: tf.Tensor) -> tf.Tensor:
            return _reshaped(
                tensor, [int(np.prod(shape[:-1])), *(tensor.shape[-1:].as_list() or [1])]
            )

        if rule.runs > 1:
            total = self._slot(variable, "accumulated", 0, shape, dtype)
            earlier = self._slot(variable, "accumulated_runs", 0, [], tf.int64)
            sums, runs = total.read_value() + gradient, earlier.read_value() + 1
            gradient = sums / rule.runs
        weights, state = rule.apply(
            as_rows(variable.read_value()),
            [as_rows(slot.read_value()) for slot in slots],
            as_rows(gradient),
            [_as_type(value, dtype) for value in self._resolved(lambda: steps)],
            tf.cast(steps + 1, dtype),
        )
        weights = _reshaped(weights, shape)
        if variable.constraint is not None:
            weights = variable.constraint(weights)
        targets = [variable, *slots, *counter]
        values = [weights, *map(_reshaped, state, shapes), steps + 1][: len(targets)]
        if rule.runs > 1:  # With no branch, which Ascend could not skip.
            due = runs >= rule.runs
            values = [compat.where(due, new, old.read_value()) for new, old in zip(values, targets)]
            values += [compat.where(due, tf.zeros_like(each), each) for each in (sums, runs)]
            targets += [total, earlier]
        with tf.control_dependencies(values):
            return tf.group(
                [tf.assign(*pair, use_locking=self._use_locking) for pair in zip(targets, values)]
            )

    def _slot(
        self, variable: Any, name: str, first: float, shape: list[int], dtype: tf.DType
    ) -> Any:
        with tf.init_scope():
            slot = self._get_or_make_slot_with_initializer(
                variable,
                tf.constant_initializer(first),
                tf.TensorShape(shape),
                dtype,
                name,
                self._slot_variable_names.get(name) or self.get_name(),
            )
        if shape != variable.shape.as_list():
            compat.save_whole(slot)  # It is no slice of what the other partitions' slots are.
        return slot


def _reshaped(tensor: tf.Tensor, shape: list[int]) -> tf.Tensor:
    """TensorFlow 1.15 turns a needless reshape into an op that lacks the mark for float32."""
    is_needless = tensor.shape.is_fully_defined() and tensor.shape.as_list() == shape
    return tensor if is_needless else tf.reshape(tensor, shape)


def _as_type(value: tf.Tensor | float, dtype: tf.DType) -> tf.Tensor:
    return tf.constant(value, dtype) if isinstance(value, float) else tf.cast(value, dtype)


def _check_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9.][\w./-]*", name, re.ASCII):
        raise checks.refuse("an optimizer's name", "a valid name for a TensorFlow op", name)
    return name


def _check_pairs(name: str, grads_and_vars: Any) -> list[tuple[Any, Any]]:
    pairs = list(grads_and_vars) if isinstance(grads_and_vars, Iterable) else []
    if not pairs or not all(isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in pairs):
        wanted = "pairs of a gradient and an embedding or variable, at least one"
        raise checks.refuse(f"{name}: grads_and_vars", wanted, pairs or grads_and_vars)
    for _, target in pairs:
        is_variable = isinstance(target, compat.Variable) and target.dtype.is_floating
        if not is_variable and source_of(target) is None:
            wanted = "a tensor from mxrec.get_sparse_embedding() or a float variable"
            raise checks.refuse(f"{name}: what a gradient is for", wanted, target)
    if all(gradient is None for gradient, _ in pairs):
        _LOG.warning("%s: every gradient is None, so this update trains nothing", name)
    return pairs
