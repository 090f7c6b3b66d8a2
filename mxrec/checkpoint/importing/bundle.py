"""A TensorFlow checkpoint, which TensorFlow reads a tensor at a time."""

from __future__ import annotations

import contextlib
import math
import os
import re
import shutil
import tempfile
import weakref
from typing import Any, Iterator

import numpy as np

from mxrec.checkpoint.importing import rules
from mxrec.checkpoint.importing.source import Array, names_in, number_in
from mxrec.format.tensor_bundle import TensorBundle

OF_OBJECT = "/.ATTRIBUTES/VARIABLE_VALUE"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
# Keras names an optimizer's variables `NAME/…` or `training/NAME/…`.
_OF_AN_OPTIMIZER = re.compile(r"(.+)/(iter|iteration|m|v)")
# Below this, a float32 power of a beta has stopped counting.
_LEAST_POWER = 1e-30
# So many that Adam's bias correction is over.
_MANY_UPDATES = 10**6


def prefix_in(path: str) -> str | None:
    """The checkpoint that a path means: a prefix, its index, a SavedModel, or a folder's latest."""
    if not os.path.isdir(path):
        prefix = path if os.path.isfile(f"{path}.index") else re.sub(r"\.index\Z", "", path)
        return prefix if os.path.isfile(f"{prefix}.index") else None
    if os.path.isfile(os.path.join(path, "variables", "variables.index")):
        return os.path.join(path, "variables", "variables")
    found = sorted(name[: -len(".index")] for name in names_in(path) if name.endswith(".index"))
    if found and os.path.isfile(os.path.join(path, "checkpoint")):
        with _tensorflow(os.path.join(path, "checkpoint")) as tf:
            state = tf.train.get_checkpoint_state(path)
        if state is not None:  # By its name alone, since the folder may have been moved.
            return os.path.join(path, os.path.basename(state.model_checkpoint_path))
    if len(found) > 1:
        raise ValueError(f"{path} has the checkpoints {', '.join(found)}; pass the prefix of one")
    return os.path.join(path, found[0]) if found else None


@contextlib.contextmanager
def _tensorflow(about: str) -> Iterator[Any]:
    try:
        import tensorflow as tf
    except ModuleNotFoundError:
        raise ValueError(f"{about} is TensorFlow's, so install TensorFlow to read it") from None
    try:
        yield tf
    except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
        cause = str(getattr(error, "message", error)).partition("\n")[0]
        raise ValueError(f"{about} is missing, truncated or damaged: {cause}") from None


class Bundle:
    """An open checkpoint. `shapes` has those of its tensors, by name."""

    def __init__(self, path: str) -> None:
        prefix = prefix_in(path)
        if prefix is None or not os.path.isfile(f"{prefix}.index"):
            raise ValueError(f"there is no TensorFlow checkpoint at {prefix or path}")
        self.prefix = prefix
        # TensorFlow would take a `[` or `*` in the prefix for a pattern, so it gets links.
        links, (folder, start) = tempfile.mkdtemp(prefix="mxrec-"), os.path.split(prefix)
        weakref.finalize(self, shutil.rmtree, links, ignore_errors=True)
        for name in names_in(folder or "."):
            if name.startswith((f"{start}.index", f"{start}.data-")):
                ending = name[len(start) :]
                os.symlink(os.path.abspath(prefix + ending), f"{links}/checkpoint{ending}")
        self._linked = f"{links}/checkpoint"
        with _tensorflow(f"{prefix}.index") as tf:
            self._reader = tf.compat.v1.train.NewCheckpointReader(self._linked)
            shapes = self._reader.get_variable_to_shape_map()
            self._dtypes = self._reader.get_variable_to_dtype_map()
        self.shapes = {name: tuple(shapes[name]) for name in sorted(shapes)}

    def is_float(self, name: str) -> bool:
        return bool(self._dtypes[name].is_floating)

    def array(self, name: str) -> Array:
        where = f"the tensor {name} of {self.prefix}"
        if name not in self.shapes:
            raise ValueError(f"{where} is missing")

        def load() -> np.ndarray:
            with _tensorflow(where):
                array = np.asarray(self._reader.get_tensor(name))
            return array.astype(np.float32) if self._dtypes[name].name == "bfloat16" else array

        return Array(where, self.shapes[name], load)

    def op(self, name: str) -> Any:
        """A tensor of the default graph that reads it, whatever its type."""
        with _tensorflow(self.prefix) as tf:
            return tf.raw_ops.RestoreV2(
                prefix=self._linked,
                tensor_names=[name],
                shape_and_slices=[""],
                dtypes=[self._dtypes[name]],
            )[0]

    def variable_names(self) -> dict[str, str]:
        """The name of each tensor's variable. An object's checkpoint has other keys than those."""
        names = {name: name for name in self.shapes}
        if _OBJECT_GRAPH in self.shapes:
            with _tensorflow(f"the objects of {self.prefix}"):
                from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

                graph = TrackableObjectGraph.FromString(self._reader.get_tensor(_OBJECT_GRAPH))
            values = (value for node in graph.nodes for value in node.attributes)
            names.update((value.checkpoint_key, value.full_name) for value in values)
        return names

    def partitions(self, name: str) -> int:
        """How many slices a variable was saved in. TensorFlow's reader does not tell that."""
        entry = TensorBundle(self.prefix).entry(name)
        return max(len(entry.slices if entry else ()), 1)

    def _scalars(self, pattern: str) -> list[Any]:
        """Of variables whose names end so, also within an object's checkpoint."""
        ending = rf"(.*/)?{pattern}({re.escape(OF_OBJECT)})?"
        names = [n for n, shape in self.shapes.items() if not shape and re.fullmatch(ending, n)]
        found = [self.array(name).load() for name in names]
        return [value.item() for value in found if value.dtype.kind in "iuf" and value >= 0]

    def step(self) -> int | None:
        return next(map(int, self._scalars("global_step")), number_in(self.prefix))

    def updates(self) -> int | None:
        """Keras counts them. `tf.train` keeps powers of its betas, but not the betas.

        It is None unless most of the counters agree, as they do with the default betas.
        """
        counted = [int(count) for count in self._scalars("(iter|_?iterations)")]
        votes = counted or [int(step) for step in self._scalars("global_step")]
        has_powers = False
        for name, beta in () if counted else (("beta1_power", 0.9), ("beta2_power", 0.999)):
            powers = set(self._scalars(rf"{name}(_[0-9]+)?"))
            has_powers |= bool(powers)
            unit = math.log(float(np.float32(beta)))
            votes += [round(math.log(p) / unit) - 1 for p in powers if _LEAST_POWER < p < 1]
        if not votes:
            return _MANY_UPDATES if has_powers else None
        support = [sum(math.isclose(a, b, rel_tol=1e-3) for b in votes) for a in votes]
        best = max(votes[support.index(max(support))], 0)
        return best if 2 * max(support) > len(votes) else None

    def optimizers(self) -> set[str]:
        """The names that its variables give to optimizers with slots like Adam's."""
        names = [name for name in self.shapes if not self.shapes[name]]
        names += [name for key, name in self.variable_names().items() if name != key]
        owners = map(_OF_AN_OPTIMIZER.fullmatch, names)
        scopes = [scope for owner in owners if owner for scope in owner[1].split("/")[:2]]
        # Of `tf.train`'s optimizers, only Adam keeps a power of its second beta.
        scopes += ["Adam"] * bool(self._scalars("beta2_power(_[0-9]+)?"))
        return set(filter(rules.LIKE_ADAM.fullmatch, scopes))
