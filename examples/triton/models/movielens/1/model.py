"""A `LiveModel` as a model of Triton's Python back end, for any signature of numbers.

The environment's `EXPORT_DIR` and `SAVE_PATH` name the export and the trainer's folder.
"""

from __future__ import annotations

import os
from typing import Any

import numpy as np
import tensorflow as tf
import triton_python_backend_utils as triton

import mxrec


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        self._model = mxrec.serving.LiveModel(os.environ["EXPORT_DIR"], os.environ["SAVE_PATH"])

    def execute(self, requests: list[Any]) -> list[Any]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: Any) -> Any:
        # Tensors cross by DLPack, since this Triton's own conversions were built for NumPy 1.
        inputs = {tensor.name(): np.from_dlpack(tensor) for tensor in request.inputs()}
        try:
            outputs = self._model.predict(**inputs)
        except Exception as error:  # Triton would fail the whole batch of requests.
            return triton.InferenceResponse(error=triton.TritonError(str(error)))
        capsules = {k: tf.experimental.dlpack.to_dlpack(tf.constant(v)) for k, v in outputs.items()}
        return triton.InferenceResponse([triton.Tensor.from_dlpack(*c) for c in capsules.items()])

    def finalize(self) -> None:
        self._model.close()
