"""What becomes of ids on their way to a layer."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from mxrec.compat.keras import versions
from mxrec.compat.keras.versions import IS_KERAS_3, keras
from mxrec.embedding.lookup.plans import Plan
from mxrec.runtime import strings

string_ids = versions.unconverted(strings.string_ids)
hashed = strings.hashed


def mask(ids: Any, padding_id: int | None) -> Any:
    """Whether each of some dense ids is not padding."""
    if IS_KERAS_3 and isinstance(ids, keras.KerasTensor):
        return PaddingMask(padding_id)(ids)
    ids = tf.convert_to_tensor(ids.ids if isinstance(ids, Plan) else ids)
    return ids != "" if ids.dtype == tf.string else tf.cast(ids, tf.int64) != padding_id


@versions.registered
class PaddingMask(keras.Operation if IS_KERAS_3 else keras.layers.Layer):  # type: ignore[misc]
    """`mask`, as a node of a functional model of Keras 3."""

    def __init__(self, padding_id: int | None, name: str | None = None) -> None:
        super().__init__(name=name)
        self.padding_id = padding_id

    def call(self, ids: Any) -> Any:
        return mask(ids, self.padding_id)

    def compute_output_spec(self, ids: Any) -> Any:
        return keras.KerasTensor(ids.shape, "bool")

    def get_config(self) -> dict[str, Any]:
        return {"padding_id": self.padding_id, "name": self.name}


def _cast_plan(plan: Plan, dtype: Any) -> Any:
    """A functional model of TensorFlow 2.6 casts its inputs even to the type that they have."""
    return plan if plan.dtype == dtype else tf.convert_to_tensor(plan)  # Which refuses clearly.


versions.dispatch_if_old(tf.cast, Plan, lambda x, dtype, name=None: _cast_plan(x, dtype))
