"""A table's arguments and its optimizer as plain data, for a layer's `get_config`."""

from __future__ import annotations

import contextlib
import inspect
import re
import threading
from typing import Any, Iterator, Mapping, NoReturn

import numpy as np
import tensorflow as tf

from mxrec import compat
from mxrec.compat.keras import versions
from mxrec.compat.keras.versions import keras
from mxrec.config import checks
from mxrec.config.table_spec import CONFIGURABLE, TableSpec
from mxrec.embedding.optimizers import catalog
from mxrec.embedding.optimizers.base import SparseOptimizer

_thread = threading.local()

# The table arguments that a layer takes by keyword. Its own `trainable` is Keras's.
TABLE_KEYWORDS = (
    *(key for key in CONFIGURABLE if key not in ("dimension", "trainable")),
    "weights",
)

# What Keras calls a layer that its user has not named, for configs that do not say.
AUTOMATIC_NAME = re.compile(r"((all_to_all|field_wise|squashed)_)?embedding(_[0-9]+)?")

_OPTIMIZERS = {name: value for name, value in vars(catalog).items() if isinstance(value, type)}


class OwnPath(str):
    """A path from a layer of this process. A clone gets it so, and a file gives a plain string."""


class _Unsaved:
    """A part of a config that a clone can take as it is, and that no file can hold."""

    def __init__(self, value: Any, refusal: str) -> None:
        self.value, self._refusal = value, refusal

    def get_config(self) -> NoReturn:
        """Keras calls this to write it out."""
        raise ValueError(self._refusal)

    def __deepcopy__(self, _: Any) -> _Unsaved:
        return self


@contextlib.contextmanager
def one_copy() -> Iterator[dict[Any, Any]]:
    """A scope in which layers that are made from configs share tables as their originals did.

    It gives the tables that have been made so far, within the outermost such scope.
    """
    if hasattr(_thread, "copies"):
        yield _thread.copies
        return
    _thread.copies = {}
    try:
        yield _thread.copies
    finally:
        del _thread.copies


def as_one_copy(wrapped: Any, _: Any, arguments: Any, keywords: Any) -> Any:
    with one_copy():
        return wrapped(*arguments, **keywords)


def from_table(spec: TableSpec) -> dict[str, Any]:
    """Like those of Keras's own layers, the weights go into a saved file and not into a config."""
    left_out = ("key_dtype", "value_dtype", "weights")
    config = {key: getattr(spec, key) for key in TABLE_KEYWORDS if key not in left_out}
    if spec.ssd_data_path is not None:
        config["ssd_data_path"] = OwnPath(spec.ssd_data_path)
    return {**config, "initializer": from_initializer(spec.initializer)}


def from_initializer(initializer: Any) -> Any:
    if not callable(initializer):
        return np.asarray(initializer, float).tolist()
    name = type(initializer).__name__
    if type(initializer).__module__.startswith("tensorflow") and hasattr(keras.initializers, name):
        # Keras cannot load TensorFlow's own initializers, but has their equals.
        arguments = {k: v for k, v in initializer.get_config().items() if k != "dtype"}
        initializer = getattr(keras.initializers, name)(**arguments)
    return from_callable(initializer)


def from_callable(value: Any) -> Any:
    """Plain data if Keras can find its way back from that, and else the callable, for a clone."""
    definition = value if inspect.isfunction(value) else type(value)
    if _is_registered(definition) or versions.is_keras_own(definition):
        plain = versions.serialize(value)
        return {"function": plain} if isinstance(plain, str) else plain  # Keras 2's form.
    return value


def _is_registered(definition: Any) -> bool:
    name = keras.utils.get_registered_name(definition)
    return keras.utils.get_registered_object(name) is definition


def to_callable(value: Any) -> Any:
    if isinstance(value, _Unsaved):
        return value.value
    if not isinstance(value, Mapping):
        return value
    if "function" in value:
        return keras.utils.deserialize_keras_object(value["function"])
    return versions.deserialize(dict(value))


def to_initializer(about: str, value: Any) -> Any:
    """Resolves Keras's names and configs, and passes anything else on."""
    if not isinstance(value, str):
        return to_callable(value)
    try:
        return keras.initializers.get(value)
    except (TypeError, ValueError):
        raise checks.refuse(f"{about}initializer", "one that Keras knows", value) from None


def from_optimizer(about: str, optimizer: SparseOptimizer | None) -> Any:
    if optimizer is None:
        return None
    kind, arguments = type(optimizer), optimizer.get_config()
    name = kind.__name__
    if kind not in _OPTIMIZERS.values():
        name = keras.utils.get_registered_name(kind)
        if not _is_registered(kind) or not _takes(kind, arguments):
            return _Unsaved(
                optimizer,
                f"{about}a file could not give back its optimizer, a {kind.__name__}. Register "
                "that class with keras.utils.register_keras_serializable and have its get_config "
                "give its arguments, or call save_weights",
            )
    return {"kind": name, **{key: _plain(about, key, arguments[key]) for key in arguments}}


def _takes(kind: type, arguments: Mapping[str, Any]) -> bool:
    """Whether these are a class's arguments, with none left to its default."""
    signature = inspect.signature(kind)
    try:
        signature.bind(**arguments)
    except TypeError:
        return False
    named = [p.name for p in signature.parameters.values() if p.default is not p.empty]
    return set(named) <= {*arguments, "use_locking"}


def _plain(about: str, key: str, value: Any) -> Any:
    if not callable(value) and not tf.is_tensor(value):
        return value
    if isinstance(value, tf.Tensor):
        return float(value)
    if compat.is_schedule(value) or (inspect.isfunction(value) and _is_registered(value)):
        return from_callable(value)
    return _Unsaved(
        value,
        f"{about}a file could not give back its optimizer's {key}, a variable or callable. "
        "Pass a LearningRateSchedule or a function with keras.utils.register_keras_serializable, "
        "or call save_weights",
    )


def to_optimizer(about: str, config: Any) -> SparseOptimizer | None:
    if not isinstance(config, Mapping):
        return to_callable(config)
    arguments = {key: to_callable(value) for key, value in config.items()}
    name = arguments.pop("kind", None)
    kind = _OPTIMIZERS.get(name) or keras.utils.get_registered_object(name)
    if not (isinstance(kind, type) and issubclass(kind, SparseOptimizer)):
        raise ValueError(
            f"{about}its optimizer is a {name!r}, which is neither one of mxrec's nor registered; "
            "import the module that registers it, or pass it in custom_objects"
        )
    return kind(**arguments)
