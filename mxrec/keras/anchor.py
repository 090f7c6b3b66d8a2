"""The Keras weight that stands for a table's rows.

Its gradient is a receipt (see `receipts`). It asks to be overwritten with its gradient, as Keras's
float8 scales do, so every optimizer hands the receipt back untouched, once for each step that it
applies. That is when the table takes its step. The weight itself stays zero.
"""

from __future__ import annotations

import itertools
import logging
import weakref
from typing import Any, Sequence

import keras
import numpy as np
import tensorflow as tf

from mxrec.backends.interface import Ticket
from mxrec.keras import callers, receipts
from mxrec.optimizers.base import SparseOptimizer
from mxrec.runtime import compat, state
from mxrec.runtime.native import ops, shaped
from mxrec.runtime.scopes import HOST
from mxrec.table.table import InnerTable

_LOG = logging.getLogger("mxrec")
_keys = itertools.count()
_anchors: weakref.WeakValueDictionary[int, Anchor] = weakref.WeakValueDictionary()

_BY_KERAS_ONLY = (
    "only a Keras 3 optimizer can train its rows: call optimizer.apply(gradients, "
    "model.trainable_variables), with those variables and not their .value"
)


class Anchor(compat.KerasVariableHooks, keras.Variable):
    """Turns the steps of a Keras optimizer into steps of one table."""

    stands_for_rows = True  # For mxrec.distributed.allreduce_gradients.

    def __init__(self, table: InnerTable) -> None:
        self._table = table
        self.optimizer: SparseOptimizer | None = None
        self.saved_with: dict[str, Any] = {}  # What a tf.train.Checkpoint takes along.
        self.ledger = receipts.Ledger()
        self._ticket_structure: Any = None
        self._key = next(_keys)
        _anchors[self._key] = self
        super().__init__("zeros", receipts.SHAPE, "float32", autocast=False, name="rows")
        self.overwrite_with_gradient = True
        self.constraint = _Refusal(table.about)

    def tf_variable(self, value: Any) -> tf.Variable:
        with tf.init_scope(), tf.device(HOST):
            return tf.Variable(value, name=self.name, constraint=_Refusal(self._table.about))

    def checkpoint_children(self) -> dict[str, Any]:
        return dict(self.saved_with)

    def watch(self, rows: tf.Tensor, ticket: Ticket) -> tf.Tensor:
        """The `Watch` of a training lookup."""
        self._ticket_structure = tf.nest.map_structure(lambda _: None, ticket)
        return self._tie(rows, tf.nest.flatten(ticket))

    def watch_read_only(self, rows: tf.Tensor) -> tf.Tensor:
        """Rows of which it is an error to ask for this weight's gradient."""
        return self._tie(rows, [])

    def _tie(self, rows: tf.Tensor, ticket: Sequence[tf.Tensor]) -> tf.Tensor:
        inputs = [tf.convert_to_tensor(self.value), *ticket]
        return shaped(ops.mxrec_watch(rows, inputs, key=self._key), rows.shape)

    def receipt_for(self, gradient: Any, ticket: Sequence[tf.Tensor]) -> tf.Tensor | None:
        """This weight's gradient, given that of a lookup's rows."""
        if ticket and self.optimizer is not None:
            return self.ledger.issue(tf.convert_to_tensor(gradient), ticket)
        if not self._is_asked_for():
            return None
        if not ticket:
            raise RuntimeError(
                f"{self._table.about}its layer was called without training=True, so its rows have "
                "no gradient. Pass training=True to the model or layer (in a subclassed model, "
                "give call() a training argument), or freeze the layer with trainable = False"
            )
        raise RuntimeError(
            f"{self._table.about}its layer has no optimizer, so its rows cannot be trained. Pass "
            "one, such as optimizer=mxrec.AdamOptimizer(), or freeze it with trainable = False"
        )

    def _is_asked_for(self) -> bool:
        """A tape computes the gradients of all that it watched, whichever ones it was asked for."""
        asking = callers.calls(tf.GradientTape, "gradient")
        if not asking or "sources" not in asking[0]:
            return True
        sources = tf.nest.flatten(asking[0]["sources"])
        return any(source is self or source is self.value for source in sources)

    def assign(self, value: Any) -> tf.Tensor:
        """Applies the gradients that `value` is the receipt for, if an optimizer is calling."""
        value = tf.convert_to_tensor(value, tf.float32)
        optimizers = [call["self"] for call in callers.calls(keras.optimizers.Optimizer, "apply")]
        if not optimizers:
            self._require_zeros(value)
            return value
        divisor = _divisor(self._table.about, optimizers)
        accumulating = bool(optimizers[0].gradient_accumulation_steps)
        job_step = tf.cast(optimizers[0].iterations, tf.int64)
        if tf.executing_eagerly():
            self._redeem(value, divisor, job_step, accumulating)
            return value
        claims = self.ledger.trace(value)
        if claims is not None:
            self._step(claims, divisor, job_step)
        else:
            anchor = weakref.proxy(self)  # TensorFlow never lets go of the function.
            inputs = [value, divisor, job_step]
            tf.py_function(lambda *values: anchor._redeem(*values, accumulating), inputs, [])
        return value

    def _require_zeros(self, value: tf.Tensor) -> None:
        """`set_weights` and the like may write back what they read."""
        message = f"{self._table.about}its weight holds no rows and stays zero; {_BY_KERAS_ONLY}"
        if not tf.executing_eagerly():
            tf.debugging.Assert(tf.reduce_all(value == 0), [message])
        elif np.any(value):
            raise RuntimeError(message)
        for call in callers.calls(keras.callbacks.EarlyStopping, "on_train_end")[-1:]:
            if self.trainable and not getattr(call["self"], "restores_rows", False):
                _LOG.warning(
                    "%sKeras's EarlyStopping restores the best dense weights, but not the rows "
                    "that go with them; use mxrec.keras.callbacks.EarlyStopping",
                    self._table.about,
                )

    def _redeem(
        self, value: tf.Tensor, divisor: Any, job_step: tf.Tensor, accumulating: bool
    ) -> None:
        about = self._table.about
        claims, unknown, issued = self.ledger.redeem(value.numpy())
        if accumulating and (claims or unknown) and issued > receipts.PLACES:
            raise RuntimeError(
                f"{about}gradient_accumulation_steps times its lookups in a step must be at most "
                f"{receipts.PLACES}, got {issued} gradients"
            )
        if accumulating and unknown:
            _LOG.warning(
                "%sthe optimizer was saved between two of its gradient_accumulation_steps, and the "
                "rows' gradients were not, so this step lacks %d of them",
                about,
                unknown,
            )
        elif unknown:
            raise RuntimeError(
                f"{about}this gradient cannot be applied to its rows. A gradient is applied once, "
                f"is among the table's latest {receipts.PLACES}, and is only added to others or "
                "multiplied by a finite number on the way. Across ranks, use "
                "mxrec.distributed.allreduce_gradients"
            )
        if claims:
            self._step(claims, float(divisor), job_step)

    def _step(self, claims: Sequence[receipts.Claim], divisor: Any, job_step: tf.Tensor) -> None:
        assert self.optimizer is not None  # Or there would have been no receipt.
        with self._table.scope("update"):
            gradients = []
            for gradient, ticket, factor in claims:
                factor = factor / divisor
                gradient = tf.convert_to_tensor(gradient)
                if tf.is_tensor(factor) or factor != 1:
                    gradient = gradient * factor
                tensors = [tf.convert_to_tensor(each) for each in ticket]
                gradients.append(
                    (tf.nest.pack_sequence_as(self._ticket_structure, tensors), gradient)
                )
            self.optimizer.update_table(self._table, gradients, job_step)


@tf.RegisterGradient("MxrecWatch")
def _watch_gradient(op: tf.Operation, gradient: Any) -> list[tf.Tensor | None]:
    anchor = _anchors.get(op.get_attr("key"))
    ticket = list(op.inputs[2:])
    receipt = None if anchor is None else anchor.receipt_for(gradient, ticket)
    return [None, receipt, *[None] * len(ticket)]


class _Refusal(keras.constraints.Constraint):
    """Only an optimizer that would leave the rows untrained gets as far as a constraint."""

    def __init__(self, about: str) -> None:
        self._about = about

    def __call__(self, _: Any) -> None:
        raise RuntimeError(self._about + _BY_KERAS_ONLY)


def _divisor(about: str, optimizers: Sequence[Any]) -> Any:
    """What optimizers that wrap one another, innermost first, divide a gradient by."""
    inner = optimizers[0]
    for option in ("clipnorm", "clipvalue", "global_clipnorm"):
        if getattr(inner, option):
            raise ValueError(
                f"{about}the Keras optimizer's {option} cannot reach its rows. Leave it out; to "
                "clip, pass the gradients through tf.clip_by_global_norm in a train_step"
            )
    if inner.use_ema:
        raise ValueError(f"{about}use_ema cannot average its rows; leave it out of the optimizer")
    divisor = float(inner.gradient_accumulation_steps or 1) * (inner.loss_scale_factor or 1)
    scalers = [each for each in optimizers if isinstance(each, keras.optimizers.LossScaleOptimizer)]
    if not scalers:
        return divisor
    if inner.gradient_accumulation_steps or state.current().size > 1:
        other = "gradient_accumulation_steps" if inner.gradient_accumulation_steps else "ranks"
        raise ValueError(
            f"{about}the scale of a LossScaleOptimizer may differ between {other}, so it cannot "
            "train these rows. Compile with auto_scale_loss=False, and set loss_scale_factor"
        )
    return divisor * tf.convert_to_tensor(scalers[0].dynamic_scale)
