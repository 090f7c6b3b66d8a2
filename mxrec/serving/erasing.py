"""Takes ids out of an export, in place.

The graph has no row and no size in it, so only the variables change. The table is indexed anew, and
the rows that stay are moved bit for bit.

TensorFlow names its data files by their number, as `variables.data-00000-of-00002`. The new
variables get another number of files, so they can lie beside the old ones until the index is
replaced. So wherever this is killed, the export loads.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import re
import tempfile
from typing import Callable, Sequence

import numpy as np

from mxrec import compat  # noqa: F401 (it says what to install)

# isort: split
import tensorflow.compat.v1 as tf

from mxrec.checkpoint.importing.bundle import Bundle
from mxrec.config import checks
from mxrec.format import aligned
from mxrec.format.offline.searching import Wanted
from mxrec.format.writing import FOLDER_LOCK
from mxrec.io import client, exports, paths, progress, trees
from mxrec.runtime.ascend.session_options import host_config
from mxrec.serving import index, layouts, protocol
from mxrec.serving.layouts import Arrays, Layout

_PREFIX = "variables"
_DATA_FILE = re.compile(rf"{_PREFIX}\.data-[0-9]+-of-([0-9]+)")
# Keras may put its scopes before a variable's name.
_OF_A_TABLE = re.compile(r"(?:.*/)?(mxrec_[^/]+/[^/]+)")
# The parts of an updatable table that tell nothing of its ids, as they are exported.
_WITHOUT_IDS = {"staged", "marks", "state", "reads"}
_BLOCK_BYTES = 1 << 24


def _keys(bundle: Bundle) -> dict[str, str]:
    """The key of each variable of a table, by its name."""
    names = ((key, _OF_A_TABLE.fullmatch(name)) for key, name in bundle.variable_names().items())
    return {match[1]: key for key, match in names if match}


def erase(
    export: str, names: Sequence[str], wanted: Wanted, timeout_secs: float
) -> dict[str, np.ndarray | None]:
    """Gives, for each table of the export, the ids that it has lost, or None if it is not named."""
    fs, folder = paths.file_system(export), os.path.join(export, _PREFIX)
    with contextlib.ExitStack() as stack:
        if not stack.enter_context(fs.locked(os.path.join(export, FOLDER_LOCK), timeout_secs)):
            raise ValueError(f"another erase has held {export} for over {timeout_secs:g} s")
        local = folder if fs.is_local else stack.enter_context(trees.local_copy(folder))
        try:
            bundle = Bundle(os.path.join(local, _PREFIX))
            keys = _keys(bundle)
            changed: Arrays = {}
            lost: dict[str, np.ndarray | None] = {}
            for name, options in layouts.tables_among(keys).items():
                lost[name] = None
                if name in names:
                    table = _Table(bundle, keys, Layout(name, 1, 0.0, options.quantize))
                    lost[name], parts = table.without(wanted, options.updatable)
                    changed.update((table.keys[part], value) for part, value in parts.items())
        except ValueError as error:
            raise ValueError(
                f"{str(error).replace(local, folder)}. The ids may still be in that export, so "
                f"delete {export}, and run this again"
            ) from None
        old = [name for name in fs.names_in(folder) if _DATA_FILE.fullmatch(name)]
        counts = {int(name.rpartition("-")[2]) for name in old}
        # Files of two numbers are what a killed run leaves, and the older ones have the ids.
        if changed or (len(counts) > 1 and lost):
            scratch = (
                exports.scratch_beside(folder) if fs.is_local else tempfile.TemporaryDirectory()
            )
            with scratch as made:
                count = next(n for n in itertools.count(1) if n not in counts)
                _write(bundle, changed, made, count)
                _publish(made, export)
            fs.remove(*(os.path.join(folder, name) for name in old))
            fs.sync(folder)
    return lost


class _Table:
    """One table among an export's variables."""

    def __init__(self, bundle: Bundle, keys: dict[str, str], layout: Layout) -> None:
        start = layout.variable("")
        self.keys = {
            name[len(start) :]: key for name, key in keys.items() if name.startswith(start)
        }
        self._bundle, self._layout = bundle, layout
        known = {"directory", "ids", layout.lines_part, *(c.name for c in layout.columns)}
        for part in sorted(self.keys.keys() - known - _WITHOUT_IDS):
            raise ValueError(
                f'{checks.about(layout.name)}its variable "{part}" is from a newer mxrec than this'
            )

    def _load(self, part: str) -> np.ndarray:
        return self._bundle.array(self.keys.get(part, self._layout.variable(part))).load()

    def without(self, wanted: Wanted, is_updatable: bool) -> tuple[np.ndarray, Arrays]:
        """The wanted ids that it has, and the parts that change if they go."""
        layout = self._layout
        if is_updatable:
            lines = self._load(layout.lines_part)
            size, dim = map(int, lines.reshape(-1)[2 : index.HEADER])
            ids = lines[-size - 2 : -2, 0]
        else:
            known = self._load("ids")
            ids = known[:-1]
        goes = wanted.among(ids)
        if not goes.any():
            return ids[goes], {}
        stay = np.flatnonzero(~goes)
        if is_updatable:
            return ids[goes], self._lines(
                lines[-size - 2 :], stay, dataclasses.replace(layout, dim=dim)
            )
        # An export without a directory has its ids in order, and finds them by a search.
        parts: Arrays = {}
        if "directory" in self.keys:
            parts["directory"] = index.build(ids[stay], int(self._load("directory")[3]))
            stay = _by_slot(stay, ids[stay], parts["directory"])
        for part in ("ids", *(column.name for column in layout.columns)):
            old = known if part == "ids" else self._load(part)
            parts[part] = aligned.zeros(
                (len(old) - len(ids) + len(stay), *old.shape[1:]), old.dtype
            )
            _move(old, stay, parts[part], layout.name)
        return ids[goes], parts

    def _lines(self, slots: np.ndarray, stay: np.ndarray, layout: Layout) -> Arrays:
        ids = slots[stay, 0]
        directory = index.build(ids, layout.dim)
        first = -(-len(directory) // layout.line_words)
        lines = aligned.zeros((first + len(ids) + 2, layout.line_words), np.int64)
        lines.reshape(-1)[: len(directory)] = directory
        _move(slots, _by_slot(stay, ids, directory), lines[first:], layout.name)
        # Its rows are no longer those of the save that it was made at.
        state = protocol.State(int(self._load("state")[0]), None, None)
        return {layout.lines_part: lines, "state": np.array(state.words(), np.int64)}


def _by_slot(places: np.ndarray, ids: np.ndarray, directory: np.ndarray) -> np.ndarray:
    """The places of some ids, in the order of their slots."""
    ordered, step = np.empty_like(places), _BLOCK_BYTES // 64
    for start in range(0, len(ids), step):
        ordered[index.slots_of(ids[start : start + step], directory)] = places[start : start + step]
    return ordered


def _move(old: np.ndarray, places: np.ndarray, new: np.ndarray, name: str) -> None:
    """Fills `new` from those places of `old`, and then with what `old` has after its rows."""
    step, rest = max(_BLOCK_BYTES // old[:1].nbytes, 1), len(new) - len(places)
    with progress.bar(f"rewriting the export of {name}", len(places), unit=" rows") as advance:
        for start in range(0, len(places), step):
            some = places[start : start + step]
            new[start : start + len(some)] = old[some]
            advance(len(some))
    new[len(places) :] = old[len(old) - rest :]


def _write(bundle: Bundle, changed: Arrays, folder: str, count: int) -> None:
    """Writes the variables, with those changes, as a checkpoint of `count` data files."""
    with tf.Graph().as_default(), tf.Session(config=host_config()) as sess:
        tensors = {
            key: tf.placeholder(tf.as_dtype(changed[key].dtype))
            if key in changed
            else bundle.op(key)
            for key in bundle.shapes
        }
        # TensorFlow makes no file without a tensor.
        tensors.update((f"mxrec-filler-{n}", tf.constant(0)) for n in range(len(tensors), count))
        parts = [os.path.join(folder, "parts", str(number)) for number in range(count)]
        os.mkdir(os.path.dirname(parts[0]))
        saves = [
            tf.raw_ops.SaveV2(
                prefix=part,
                tensor_names=keys,
                shape_and_slices=[""] * len(keys),
                tensors=[tensors[key] for key in keys],
            )
            for part, keys in zip(parts, (list(tensors)[n::count] for n in range(count)))
        ]
        with tf.control_dependencies(saves):
            merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts, destination_prefix=os.path.join(folder, _PREFIX)
            )
        try:
            sess.run(merge, {tensors[key]: value for key, value in changed.items()})
        except tf.errors.OpError as error:
            raise OSError(f"an export could not be rewritten: {error.message}") from None


def _publish(made: str, export: str) -> None:
    fs, folder = paths.file_system(export), os.path.join(export, _PREFIX)
    put: Callable[[str, str], None] = fs.move if fs.is_local else client.upload
    # It is a hash of the old files. TensorFlow loads an export without it.
    fs.remove(os.path.join(export, "fingerprint.pb"))
    for names in (list(filter(_DATA_FILE.fullmatch, os.listdir(made))), [f"{_PREFIX}.index"]):
        for name in names:
            paths.file_system(made).sync(os.path.join(made, name))
            put(os.path.join(made, name), os.path.join(folder, name))
        fs.sync(folder)
