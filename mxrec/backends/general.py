"""What both back ends need to train rows by a rule for which the core has no kernel.

Such a rule runs as TensorFlow ops, between a gather of the rows with their state and a scatter. It
is usually a stock optimizer's own update on scratch variables, which concurrent runs would mix up.
So the whole update holds a mutex.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Sequence

import tensorflow.compat.v1 as tf

from mxrec import compat
from mxrec.backends.interface import Rule
from mxrec.config.table_spec import ShardSpec
from mxrec.runtime import scopes
from mxrec.runtime.ascend import adapter
from mxrec.runtime.native import core


def is_general(rule: Rule) -> bool:
    return not core.has_kernel(rule.name)


def checked(rule: Rule, specs: Sequence[ShardSpec]) -> Rule:
    """Raises if the rule cannot train these shards. Otherwise it gives the rule to apply."""
    for spec in specs:
        obstacle = _obstacle(spec)
        if obstacle:
            raise ValueError(
                f"{spec.about}mxrec has no kernel for the optimizer {rule.name}, and {obstacle}, "
                "or use one of mxrec's optimizers"
            )

    def apply(rows: tf.Tensor, state: Any, gradient: tf.Tensor, *rest: Any) -> Any:
        rows, state = rule.apply(rows, state, gradient, *rest)
        # A rule may hide an infinite gradient, as `sign` does. The NaN has that row skipped.
        return rows + (gradient - gradient), state

    return dataclasses.replace(rule, apply=apply)


def _obstacle(spec: ShardSpec) -> str:
    if spec.storage_dtype != "float32":
        return f"only a kernel can round to {spec.storage_dtype}; leave storage_dtype out"
    if adapter.in_use():
        return "only a kernel can run on Ascend; train without the NPU"
    if compat.is_compiled():
        return "XLA cannot compile its update; pass jit_compile=False"
    return ""


def exclusively(
    changes: Sequence[Any], update: Callable[[], Any], mutex: str = "mxrec_general_rules"
) -> tf.Operation | None:
    """Builds `update` under a mutex, by default the session's one for general rules.

    It takes the mutex only once the changes are there. A holder that had to wait for another rank
    could block the update which that rank is waiting for.
    """
    ready = [each for each in tf.nest.flatten(list(changes)) if isinstance(each, tf.Tensor)]
    with scopes.host(), tf.control_dependencies(ready):
        lock = tf.raw_ops.MutexLock(mutex=tf.raw_ops.MutexV2(shared_name=mutex))
    try:
        with tf.control_dependencies([lock]):
            done = update()
        with scopes.host(), tf.control_dependencies([done]):
            return tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)
    finally:
        del lock  # When eager, a traceback that kept this frame would keep the mutex locked.
