"""Which dense weights an updatable export has, and how they travel. It needs no TensorFlow.

They are sent as a table is, in one int64 matrix. Each weight begins a new line, so the server can
use it where it lies.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Sequence

import numpy as np

from mxrec.format.tensor_bundle import numpy_type

VARIABLES, KERAS = "variables", "keras"
# TensorFlow's tensors are aligned to 64 bytes.
LINE_WORDS = 8


@dataclasses.dataclass(frozen=True)
class Weight:
    """One variable that the outputs read.

    Attributes:
      name: a session's name for it, or its label in a Keras model.
      keys: the names that a checkpoint may have for it. With Keras, one for each of `models`.
      whole, start: for a partition, the shape of the whole variable, and where it begins in that.
    """

    name: str
    dtype: str
    shape: Sequence[int]
    keys: Sequence[str]
    whole: Sequence[int] | None = None
    start: Sequence[int] | None = None

    @property
    def size(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64))

    @property
    def nbytes(self) -> int:
        return self.size * numpy_type(self.dtype).itemsize

    @property
    def line_count(self) -> int:
        return max(-(-self.nbytes // (8 * LINE_WORDS)), 1)


@dataclasses.dataclass(frozen=True)
class DenseLayout:
    """The dense weights of an export.

    Attributes:
      kind: `VARIABLES` for a session's or an Estimator's, or `KERAS`.
      obstacles: why they cannot follow a checkpoint. If there is any, `weights` is empty.
      models: the Keras models whose checkpoints hold them, as the label and shape of each weight.
    """

    kind: str
    weights: Sequence[Weight] = ()
    obstacles: Sequence[str] = ()
    models: Sequence[Sequence[Sequence[Any]]] = ()

    line_words = LINE_WORDS

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> DenseLayout:
        return cls(**{**stored, "weights": [Weight(**each) for each in stored["weights"]]})

    @property
    def is_empty(self) -> bool:
        """Whether the model has tables alone."""
        return not (self.weights or self.obstacles)

    def lines(self, values: Sequence[np.ndarray]) -> np.ndarray:
        """The matrix of these values, one for each weight."""
        lines = np.zeros((sum(each.line_count for each in self.weights), LINE_WORDS), np.int64)
        first = 0
        for weight, value in zip(self.weights, values):
            room = lines[first:].reshape(-1).view(numpy_type(weight.dtype))
            room[: weight.size] = value.reshape(-1)
            first += weight.line_count
        return lines
