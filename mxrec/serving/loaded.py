"""One updatable export, in a session of this process."""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Any, Mapping

import numpy as np
import tensorflow.compat.v1 as tf

from mxrec.config import checks
from mxrec.io import trees
from mxrec.runtime.ascend.session_options import host_config
from mxrec.serving import protocol
from mxrec.serving.follower import Follower
from mxrec.serving.signatures import dense_infos


class LoadedExport:
    """An export and its follower. Once `closed` is set, it takes no further request.

    Attributes:
      users: how many threads are calling it. Its owner counts them.
    """

    def __init__(self, path: str, save_path: str, dense: bool, closed: threading.Event) -> None:
        self.path, self.users, self._closed = path, 0, closed
        self.follower = Follower(self.call, f"the model {path}", save_path, dense)
        self._uncounted: dict[str, dict[str, int]] = {}
        # With oneDNN, TensorFlow never gives large blocks back, and so would keep a table that is
        # replaced. It reads this when it first allocates.
        os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
        self._sess = tf.Session(graph=tf.Graph(), config=host_config())
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            self._load()
            stack.pop_all()

    def _load(self) -> None:
        with trees.local_copy(self.path) as folder, self._sess.graph.as_default():
            try:
                model = tf.saved_model.load(self._sess, [tf.saved_model.SERVING], folder)
            except (tf.errors.OpError, OSError, RuntimeError, ValueError) as error:
                cause = str(getattr(error, "message", error)).replace(folder, self.path)
                raise ValueError(f"the export {self.path} cannot be loaded: {cause}") from error
        signatures = model.signature_def
        if protocol.STATUS not in signatures:
            raise ValueError(
                f"the export {self.path} is not updatable; make it with updatable=True"
            )
        self._signatures = dict(signatures)
        self._inputs = dense_infos(signatures["serving_default"].inputs)
        outputs = dense_infos(signatures["serving_default"].outputs)
        self._outputs = {key: info.name for key, info in outputs.items()}
        self.status()  # It refuses a format that it does not know.

    def warm_up_updates(self) -> None:
        """A signature's first run optimizes its graph, which is better not done beside requests."""
        if protocol.UPDATE in self._signatures:
            self.call(protocol.UPDATE, protocol.IDLE)

    def _run(self, fetches: Any, feeds: dict[str, Any]) -> Any:
        if self._closed.is_set():
            raise RuntimeError(f"{self.follower.label} is closed")
        return self._sess.run(fetches, feeds)

    def call(self, name: str, request: bytes) -> bytes:
        signature, requests = self._signatures[name], np.array([request], object)
        feeds = {signature.inputs["request"].name: requests}
        return self._run(signature.outputs["answer"].name, feeds)[0]

    def status(self) -> protocol.Status:
        return protocol.status_of(self.call)

    def predict(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        if inputs.keys() != self._inputs.keys():
            raise checks.refuse("the inputs", str(sorted(self._inputs)), sorted(inputs))
        feeds = {info.name: _fed(key, inputs[key], info) for key, info in self._inputs.items()}
        return self._run(self._outputs, feeds)

    def warm_up(self, inputs: Mapping[str, Any]) -> None:
        """Spares the first request the wait for TensorFlow's optimizer."""
        with contextlib.suppress(ValueError, TypeError, tf.errors.OpError):  # It may take others.
            self.predict(inputs)
        self._uncounted = self.status().reads

    def reads(self) -> dict[str, dict[str, int]]:
        """By table, the counts of the requests' lookups."""
        return {
            name: {key: n - self._uncounted.get(name, {}).get(key, 0) for key, n in counts.items()}
            for name, counts in self.status().reads.items()
        }

    def close(self) -> None:
        self._sess.close()


def _fed(key: str, value: Any, info: Any) -> Any:
    """A session would cut any number down to the input's integers, and so look up other ids."""
    dtype = tf.as_dtype(info.dtype)
    if not dtype.is_integer:
        return value
    array, limits = np.asarray(value), np.iinfo(dtype.as_numpy_dtype)
    if array.dtype == limits.dtype or not array.size:
        return array
    if (
        array.dtype.kind not in "iub"
        or int(array.min()) < limits.min
        or int(array.max()) > limits.max
    ):
        raise checks.refuse(f'the input "{key}"', f"integers that fit {dtype.name}", value)
    return array
