"""The rule by which a stock optimizer, or a subclass, trains rows in a session's graph."""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.interface import Rule
from mxrec.compat import legacy_optimizers, optimizers
from mxrec.embedding.optimizers import shadow, trials
from mxrec.embedding.optimizers.base import TWINS, SparseOptimizer
from mxrec.embedding.optimizers.keras_kernels import Arguments, kernel_for
from mxrec.embedding.table.table import InnerTable
from mxrec.runtime import state

Steps = Callable[[], tf.Tensor]


class Trainer(NamedTuple):
    """The first two arguments of `update_tables`.

    Build that update after the optimizer's own, and make it run before: it reads the state that all
    of the optimizer's variables share, such as Adam's powers of beta.
    """

    rule: Rule
    numbers: Callable[[Steps], Sequence[Any]]
    shares_state: bool  # Whether it may have such state, which only its own update advances.
    factor: Callable[[], tf.Tensor] | None = None  # Gives what the gradient is multiplied by first.


class Trainers:
    """The trainers of one optimizer. Tables that get the same one can take their step together."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._made: dict[int | None, Trainer] = {}

    def of(self, table: InnerTable) -> Trainer:
        """Raises a `ValueError` that names the optimizer, if it cannot train rows."""
        if not isinstance(self._optimizer, tf.train.Optimizer):
            if None not in self._made:
                self._made[None] = _of_keras(table, self._optimizer)
            return self._made[None]
        twin = TWINS.get(type(self._optimizer))
        dim = None if twin else table.spec.dimension
        if dim not in self._made:
            self._made[dim] = self._fused(twin) if twin else self._general(table)
        return self._made[dim]

    def _fused(self, kind: type[SparseOptimizer]) -> Trainer:
        twin = kind(**optimizers.arguments_of(self._optimizer, kind))
        if not isinstance(self._optimizer, tf.train.AdamOptimizer):
            return Trainer(twin.rule, twin.numbers, False)

        def numbers(steps: Steps) -> list[Any]:
            # The kernel corrects the bias by the table's steps, and stock Adam by those of all its
            # updates. They differ where it has another update, or where one of them was loaded.
            rate, *rest = twin.numbers(steps)
            t = tf.cast(steps() + 1, tf.float64)
            ours = [tf.cast(tf.cast(beta, tf.float32), tf.float64) ** t for beta in rest[:2]]
            powers = optimizers.beta_powers(self._optimizer)
            theirs = [tf.cast(power.read_value(), tf.float64) for power in powers]
            ratio = _correction(*theirs) / _correction(*ours)
            return [rate * tf.cast(ratio, tf.float32), *rest]

        return Trainer(twin.rule, numbers, True)

    def _general(self, table: InnerTable) -> Trainer:
        name = type(self._optimizer).__name__

        def trial(*arguments: Any) -> shadow.Trial:
            return _or_refuse(table, name, lambda: trials.train(self._optimizer, *arguments))

        def step(*arguments: Any) -> Any:
            return _or_refuse(table, name, lambda: self._step(table, *arguments))

        layout = shadow.examine(table.about, f"tf.train.{name}", table.spec.dimension, trial)
        return Trainer(layout.rule(step), lambda steps: [], True)

    def _step(self, table: InnerTable, rows: Any, slots: shadow.Slots, gradient: tf.Tensor) -> Any:
        def private(value: Any) -> Any:
            is_shared = isinstance(value, compat.Variable) and value.graph is table.graph
            return shadow.scratch(value.read_value()) if is_shared else value

        copy = optimizers.copied(self._optimizer, private, keep_shared=True)
        optimizers.set_slots(copy, rows, slots)
        return optimizers.update_all_rows(copy, rows, gradient)


class _KerasArguments(Arguments):
    def now(self, name: str) -> float:
        return legacy_optimizers.initial_argument(self.optimizer, name)


def _of_keras(table: InnerTable, optimizer: Any) -> Trainer:
    """For one of Keras's legacy optimizers, which TensorFlow 2's canned Estimators use."""
    kernel = None
    if compat.library_classes(optimizer):
        kernel = kernel_for(_KerasArguments(optimizer, is_legacy=True))
    refusal = f"{table.about}Keras's {type(optimizer).__name__} cannot train its rows in a session"
    if kernel is None:
        raise ValueError(
            f"{refusal}. Use Keras's own SGD, Adagrad, Adadelta, Adam without amsgrad, RMSprop or "
            "Ftrl, or any optimizer of tf.train"
        )
    for option in legacy_optimizers.clippings(optimizer):
        if state.current().size > 1:
            raise ValueError(f"{refusal} with {option} on several ranks; leave that out")
        if option not in ("clipnorm", "global_clipnorm"):
            raise ValueError(f"{refusal} with {option}; use clipnorm")
    rule, numbers, rate_in_gradient = kernel
    rate = functools.partial(legacy_optimizers.present_rate, optimizer)
    return Trainer(
        rule,
        lambda _: numbers(rate(), tf.convert_to_tensor(optimizer.iterations)),
        True,
        rate if rate_in_gradient else None,
    )


def _correction(first_power: tf.Tensor, second_power: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(1 - second_power) / (1 - first_power)


def _or_refuse(table: InnerTable, name: str, work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        raise ValueError(
            f"{table.about}{name} cannot train its rows, as its update fails on a copy of them: "
            f"{error!r}. Give the table another optimizer, such as mxrec.AdamOptimizer"
        ) from error
