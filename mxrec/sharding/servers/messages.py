"""Many tensors as one, between a worker and a server. See cpp/ops/message_ops.cc."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.runtime.native import ops, optional_input, shaped

VECTOR = 0  # In place of a width.

tf.no_gradient("MxrecPackMessages")
tf.no_gradient("MxrecUnpackMessages")


def pack(
    receivers: int,
    whole: Sequence[tf.Tensor] = (),
    divided: Sequence[tuple[tf.Tensor, tf.Tensor]] = (),
) -> list[tf.Tensor]:
    """One message for each receiver, of tensors of one type.

    Args:
      whole: tensors that every receiver gets.
      divided: pairs of a tensor and `sizes`, of which receiver `r` gets the next `sizes[r]`
        entries. They come first in the message.
    """
    tensors = [*(tensor for tensor, _ in divided), *whole]
    sizes = [sizes for _, sizes in divided] + [optional_input(None)] * len(whole)
    return ops.mxrec_pack_messages(receivers, tensors, sizes, M=receivers)


def unpack(messages: Sequence[tf.Tensor], widths: Sequence[int]) -> list[tf.Tensor]:
    """Each tensor's parts from all the messages, joined into a matrix of its width or a vector."""
    tensors = ops.mxrec_unpack_messages(np.array(widths, np.int64), messages, N=len(widths))
    return [
        shaped(tensor, [None] if width == VECTOR else [None, width])
        for tensor, width in zip(tensors, widths)
    ]
