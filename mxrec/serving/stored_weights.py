"""Finds a step's dense weights, and matches them with an export's. It needs no TensorFlow.

A match is certain, or it is an error: a server with wrong weights would give no sign of it.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from mxrec.checkpoint.dense import named_arrays
from mxrec.format import prefixes
from mxrec.format.manifest import Save
from mxrec.format.opening import Opened, Place
from mxrec.format.tensor_bundle import TensorBundle
from mxrec.serving.dense_layout import KERAS, VARIABLES, DenseLayout, Weight

ROWS_ALONE = "To follow the rows alone, pass dense=False, or --no-dense to mxrec push"
_EXPORT_AGAIN = "export the model that the trainer saves"
_MAKERS = {KERAS: "a Keras model", VARIABLES: "a session or an Estimator"}


class Stored(NamedTuple):
    """The dense weights of a step.

    Attributes:
      save: what a server that has them records.
      read: gives the value of each weight of a layout of this kind.
    """

    save: Save
    kind: str
    where: str
    read: Callable[[DenseLayout], list[np.ndarray]]

    def lines(self, layout: DenseLayout) -> np.ndarray:
        """Raises `ValueError` if the files are damaged, or do not match the export."""
        try:
            if layout.obstacles:
                raise _Mismatch(layout.obstacles[0])
            if layout.kind != self.kind:
                raise _Mismatch(
                    f"they are those of {_MAKERS[self.kind]}, and the export was made from "
                    f"{_MAKERS[layout.kind]}; {_EXPORT_AGAIN}"
                )
            return layout.lines(self.read(layout))
        except _Mismatch as mismatch:
            raise ValueError(
                f"the export cannot take the dense weights of {self.where}: {mismatch}. "
                + ROWS_ALONE
            ) from None


class _Mismatch(Exception):
    pass


def find(place: Place, opened: Opened, kind: str) -> Stored | None:
    """None if the step has tables alone. `kind` is the export's."""
    folder, save = opened.folder, opened.manifest.save
    if opened.manifest.dense == KERAS:

        def read(layout: DenseLayout) -> list[np.ndarray]:
            with named_arrays.stored_arrays(folder, opened.manifest) as arrays:
                return _of_keras(arrays, layout)

        return Stored(save, KERAS, folder.describe(save.step), read)
    is_paired = folder.fs.exists(folder.kept_path(save))
    pointed = _pointed(opened) if is_paired else {}
    for prefix, checksum in pointed.items():
        if prefixes.index_checksum(prefix) == checksum:
            return _variables(save, prefix, checksum)
    for prefix in pointed:
        raise ValueError(
            f"{prefix}.index is not the one that was saved with {folder.describe(save.step)}: it "
            "is missing or damaged, or another save has replaced it"
        )
    found = _numbered(place, opened) if kind == VARIABLES else None
    if found is None and is_paired:
        raise ValueError(
            f"{folder.describe(save.step)} was saved with variables, whose files are missing; copy "
            f"the whole folder. {ROWS_ALONE}"
        )
    return found


def _pointed(opened: Opened) -> dict[str, str]:
    """The prefixes that pointers tie to the save, each with the checksum of its index."""
    pointers = prefixes.pointers(opened.folder)
    # A folder may have thousands, of which the right one mostly has the step's number.
    likely = [path for path, (prefix, _) in pointers.items() if prefix.endswith(f"-{opened.step}")]
    found: dict[str, str] = {}
    for some in (likely, pointers):
        for path in () if found else some:
            with contextlib.suppress(ValueError, FileNotFoundError):  # It may be another save's.
                if prefixes.read_pointer(path) == opened.manifest.save:
                    found.update([pointers[path]])
    return found


def _numbered(place: Place, opened: Opened) -> Stored | None:
    """A plain saver's checkpoint goes with the step of its number, as it does for a restore.

    It may be written after the tables, so a server knows it by its own checksum.
    """
    folder, ending = opened.folder, f"-{opened.step}.index"
    names = sorted(name for name in folder.fs.names_in(folder.path) if name.endswith(ending))
    listed = [os.path.join(folder.path, name[: -len(".index")]) for name in names]
    found = {prefixes.index_checksum(p): p for p in ([place.path] if place.is_prefix else listed)}
    found.pop(None, None)
    if len(found) > 1:
        raise ValueError(
            f"{folder.describe(opened.step)} has differing checkpoints: {', '.join(names)}; "
            f"save only one of them into that folder. {ROWS_ALONE}"
        )
    for checksum, prefix in found.items():
        return _variables(Save(opened.step, str(checksum)), prefix, str(checksum))
    return None


def _variables(save: Save, prefix: str, checksum: str) -> Stored:
    def read(layout: DenseLayout) -> list[np.ndarray]:
        bundle = TensorBundle(prefix)
        if bundle.checksum != checksum:
            raise ValueError(f"{prefix} was replaced while it was read")
        keys = [_key_in(bundle, weight) for weight in layout.weights]
        tensors = bundle.read(keys)
        return [_part(tensors[key], weight) for key, weight in zip(keys, layout.weights)]

    return Stored(save, VARIABLES, prefix, read)


def _key_in(bundle: TensorBundle, weight: Weight) -> str:
    entries = {key: bundle.entry(key) for key in weight.keys}
    held = {key: entry for key, entry in entries.items() if entry is not None}
    if not held:
        raise _Mismatch(
            f'they lack the variable "{weight.name}"; save all that the outputs read, with a saver '
            "that is made before the export"
        )
    if len(held) > 1:
        raise _Mismatch(
            f'the savers of the exported graph have the names {list(held)} for "{weight.name}", '
            "and the checkpoint has them all; export from a graph with just one of those savers"
        )
    ((key, entry),) = held.items()
    _check_fit(weight, entry.dtype, entry.shape)
    return key


def _check_fit(weight: Weight, dtype: str, shape: Sequence[int]) -> None:
    own = f"{weight.dtype} {list(weight.whole or weight.shape)}"
    if own != f"{dtype} {list(shape)}":
        raise _Mismatch(
            f'"{weight.name}" is {own} in the export, and {dtype} {list(shape)} there; '
            + _EXPORT_AGAIN
        )


def _part(tensor: Any, weight: Weight) -> np.ndarray:
    extents = zip(weight.start or (), weight.shape)
    return tensor[(*(slice(at, at + length) for at, length in extents), ...)]


def _of_keras(arrays: Mapping[str, np.ndarray], layout: DenseLayout) -> list[np.ndarray]:
    count = sum(key.startswith("model.") for key in arrays)
    stored = {key: arrays[key] for key in map("model.{}".format, range(count))}
    labels = arrays["labels"].tolist() if "labels" in arrays else None
    values = []
    for weight, key in zip(layout.weights, _keras_keys(layout, stored, labels)):
        value, dtype = stored[key], stored[key].dtype.name
        if (weight.dtype, dtype) == ("bfloat16", "float32"):  # It was widened to be stored.
            value, dtype = np.asarray(value.view(np.uint32) >> 16), weight.dtype
        _check_fit(weight, dtype, value.shape)
        values.append(value)
    return values


def _keras_keys(layout: DenseLayout, stored: dict[str, Any], labels: list[str] | None) -> list[str]:
    """By position if the stored model is one that the export knows, and otherwise by name."""
    shapes = [list(array.shape) for array in stored.values()]
    for number, model in enumerate(layout.models):
        is_same = labels in (None, [label for label, _ in model])
        if is_same and shapes == [list(shape) for _, shape in model]:
            return [weight.keys[number] for weight in layout.weights]
    names, labels = [weight.name for weight in layout.weights], labels or []
    for name in names:
        is_named = named_arrays.UNNAMED not in name.partition("/")[0]
        if not (is_named and labels.count(name) == names.count(name) == 1):
            raise _Mismatch(
                f'they are those of another model, in which the weight "{name}" cannot be told by '
                f"its name; {_EXPORT_AGAIN}, or give each layer the same name in both models"
            )
    return [f"model.{labels.index(name)}" for name in names]
