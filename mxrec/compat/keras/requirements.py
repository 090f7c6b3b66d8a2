"""What `mxrec.keras` needs of the installation."""

from __future__ import annotations

import importlib
import importlib.util
import os
import re
from typing import Any, NoReturn

import tensorflow as tf

_OLDEST_TENSORFLOW = (2, 6)
_FIRST_WITH_KERAS_3 = (2, 16)
_OLDEST_KERAS_3 = (3, 10)


def chosen_keras() -> Any:
    """The module that `tf.keras` stands for. Raises `ImportError` if the layers cannot use it."""
    if _release(tf.__version__) < _OLDEST_TENSORFLOW:
        _refuse(f"this is TensorFlow {tf.__version__}")
    if _release(tf.__version__) < _FIRST_WITH_KERAS_3:
        return tf.keras
    if _asks_for_keras_2():
        try:
            return importlib.import_module("tf_keras")
        except ImportError:
            _refuse("TF_USE_LEGACY_KERAS selects Keras 2, and tf_keras cannot be imported")
    keras = importlib.import_module("keras")
    if _release(keras.__version__) < _OLDEST_KERAS_3:
        _refuse(f"this is Keras {keras.__version__}")
    if keras.backend.backend() != "tensorflow":
        _refuse(f'the back end of Keras is "{keras.backend.backend()}"')
    return keras


def has_keras_2() -> bool:
    """Whether `chosen_keras` would give Keras 2. It imports none."""
    if _release(tf.__version__) < _FIRST_WITH_KERAS_3:
        return _release(tf.__version__) >= _OLDEST_TENSORFLOW
    return _asks_for_keras_2() and importlib.util.find_spec("tf_keras") is not None


def _asks_for_keras_2() -> bool:
    return os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True")


def _refuse(fault: str) -> NoReturn:
    raise ImportError(
        "mxrec.keras needs Keras 3 (3.10 or later) or Keras 2 on TensorFlow 2.6 or later, but "
        f"{fault}. Without that, use mxrec.get_embedding_table in a session's graph"
    )


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
