"""The rule by which a table's rows train: their layer's own, or a Keras optimizer's."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import tensorflow as tf

from mxrec import compat
from mxrec.backends.interface import Rule
from mxrec.compat.keras import optimizers, versions
from mxrec.embedding.optimizers.base import SparseOptimizer
from mxrec.embedding.optimizers.keras_kernels import Arguments, kernel_for
from mxrec.keras.proxy import Proxy
from mxrec.keras.shadow import shadow_of

Values = Sequence[tf.Tensor]


class Trainer(NamedTuple):
    """Tables that have the same trainer take their step together.

    Attributes:
      read: gives the values that the step needs of the Keras optimizer, from the number of steps
        that it has taken. Call it before that optimizer's own step changes them.
      rule: gives the rule for those values.
      numbers: gives the rule's hyperparameters, from those values and the function that counts a
        table's updates.
      rate_in_gradient: whether the gradient is multiplied beforehand by the first value.
      advance: does to the Keras optimizer's own numbers what a step on a dense weight would. It
        gets the values, and whether a step is due.
    """

    read: Callable[[tf.Tensor], Values]
    rule: Callable[[Values], Rule]
    numbers: Callable[[Values, Callable[[], tf.Tensor]], Sequence[Any]]
    keeps_state: bool
    rate_in_gradient: bool = False
    advance: Callable[[Values, Any], None] | None = None


def trainers(proxies: Sequence[Proxy], followed: Any) -> dict[Proxy, Trainer]:
    """`followed` is the Keras optimizer that a layer with none of its own follows."""
    own: list[tuple[SparseOptimizer, Trainer]] = []
    fused: dict[bool, Trainer | None] = {}
    following: dict[Any, Trainer] = {}
    found = {}
    for proxy in proxies:
        optimizer = proxy.optimizer
        if optimizer is not None:
            known = [trainer for other, trainer in own if alike(other, optimizer)]
            found[proxy] = known[0] if known else _own(optimizer)
            own += [] if known else [(optimizer, found[proxy])]
            continue
        may_decay = optimizers.may_decay(followed, proxy.weight, proxy.table.spec.name)
        if may_decay not in fused:
            fused[may_decay] = _fused(followed, may_decay)
        key = may_decay if fused[may_decay] else shadow_of(followed, proxy.table, may_decay)
        if key not in following:
            following[key] = fused[may_decay] or _general(followed, key)
        found[proxy] = following[key]
    return found


def alike(first: SparseOptimizer, second: SparseOptimizer) -> bool:
    def same(one: Any, other: Any) -> bool:
        if one is not other and compat.is_schedule(one) and type(one) is type(other):
            return versions.is_keras_own(type(one)) and one.get_config() == other.get_config()
        return one is other or (isinstance(one, (str, int, float)) and one == other)

    if first is second:
        return True
    ours, theirs = first.get_config(), second.get_config()
    return type(first) is type(second) and all(same(ours[key], theirs[key]) for key in ours)


def _own(optimizer: SparseOptimizer) -> Trainer:
    rule = optimizer.rule
    return Trainer(lambda _: [], lambda _: rule, lambda _, steps: optimizer.numbers(steps), False)


def _general(optimizer: Any, shadow: Any) -> Trainer:
    settings = shadow.settings(optimizer)
    return Trainer(
        lambda steps: shadow.read(optimizer, steps),
        lambda values: shadow.rule(settings, values),
        lambda *_: [],
        shadow.keeps_state,
        advance=lambda values, is_due: shadow.advance(optimizer, values, is_due),
    )


class _Arguments(Arguments):
    def __init__(self, optimizer: Any, may_decay: bool) -> None:
        decay = getattr(optimizer, "weight_decay", None) if may_decay else None
        super().__init__(optimizer, versions.is_legacy(optimizer), decay)

    def now(self, name: str) -> float:
        with tf.init_scope():
            value = getattr(self.optimizer, name, None)
            if value is None:
                value = self.optimizer.get_config().get(name, 0) if self.is_legacy else 0
            return float(value.numpy() if hasattr(value, "numpy") else value)


def _fused(optimizer: Any, may_decay: bool) -> Trainer | None:
    """None for an optimizer whose rows need a shadow."""
    if not versions.is_keras_own(type(optimizer)):
        return None
    kernel = kernel_for(_Arguments(optimizer, may_decay))
    if kernel is None:
        return None
    rule, numbers, rate_in_gradient = kernel
    return Trainer(
        lambda steps: [versions.present_rate(optimizer), steps],
        lambda _: rule,
        lambda values, _: numbers(*values),
        bool(rule.vectors),
        rate_in_gradient,
    )
