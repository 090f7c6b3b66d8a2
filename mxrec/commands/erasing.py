"""`mxrec erase`: finds all that may hold the ids, has each rewritten, and says what it has done."""

from __future__ import annotations

import argparse
import itertools
import os
import re
import time
from typing import Iterator

import numpy as np

from mxrec.commands import ids as id_text
from mxrec.commands import terminal
from mxrec.config import checks
from mxrec.config.table_spec import check_name
from mxrec.format import manifest
from mxrec.format.folder import step_named
from mxrec.format.offline.erasing import Erasing, Patience, stored_saves
from mxrec.format.offline.searching import Wanted
from mxrec.format.opening import Place
from mxrec.io import client, exports, paths

_INDEX = "variables/variables.index"
# An Estimator makes an export under this name, with the time at which it began.
_OF_AN_ESTIMATOR = re.compile(r"temp-([0-9]{1,12})")
_LONGEST_EXPORT_SECS = 24 * 3600
_OTHER_FILES = re.compile(r".*\.(keras|h5|npz|tsv|partial)|projector_config\.pbtxt", re.DOTALL)
_MOST_NOTES = 10


class _Tree:
    """What lies below a folder, beside its own steps.

    Attributes:
      unfinished: the folders of exports that are under way, or were killed.
      unsearched: what may hold rows too, and is of a kind that cannot be rewritten.
    """

    def __init__(self, root: str) -> None:
        self.exports: set[str] = set()
        self.unfinished: set[str] = set()
        self.unsearched: set[str] = set()
        names = set(self._names(root))
        for name in names:
            *above, last = parts = name.split("/")
            hidden = next((n for n, part in enumerate(parts) if exports.is_hidden(part)), None)
            if hidden is not None:
                self.unfinished.add(os.path.join(root, *parts[: hidden + 1]))
            elif "/".join(parts[-2:]) == _INDEX:
                self.exports.add(os.path.join(root, *parts[:-2]))
            elif manifest.SAVED_FILE.fullmatch(last):
                if len(above) != 1 or step_named(above[0]) is None:
                    is_step = bool(above) and step_named(above[-1]) is not None
                    self.unsearched.add(os.path.join(root, *above[: len(above) - is_step]))
            elif _OTHER_FILES.fullmatch(last) or self._is_object_checkpoint(root, name):
                self.unsearched.add(os.path.join(root, name))
            for n, part in enumerate(above[:-1]):
                is_temporary = _OF_AN_ESTIMATOR.fullmatch(part) and above[n + 1] == "variables"
                if is_temporary and "/".join([*above[: n + 1], _INDEX]) not in names:
                    self.unfinished.add(os.path.join(root, *above[: n + 1]))

    def _names(self, root: str) -> Iterator[str]:
        if paths.is_url(root):
            yield from client.files_under(root)
            return

        def fail(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):  # A job may have removed it just now.
                raise error

        inside = os.path.join(os.path.realpath(root), "")
        for folder, folders, names in os.walk(root, onerror=fail):
            for name in [*names, *filter(exports.is_hidden, folders)]:
                yield os.path.relpath(os.path.join(folder, name), root)
            for path in (os.path.join(folder, name) for name in folders):
                is_outside = os.path.islink(path) and not os.path.realpath(path).startswith(inside)
                if is_outside and step_named(os.path.relpath(path, root)) is None:
                    self.unsearched.add(path)

    @staticmethod
    def _is_object_checkpoint(root: str, name: str) -> bool:
        path = os.path.join(root, name)
        try:
            return name.endswith(".index") and b"OBJECT_GRAPH" in paths.file_system(path).read(path)
        except FileNotFoundError:
            return False


def _remove_unfinished(path: str, patience: Patience) -> None:
    """Waits for an export that is under way, and removes one that was killed."""
    fs, began = paths.file_system(path), _OF_AN_ESTIMATOR.fullmatch(os.path.basename(path))
    is_old = began is not None and int(began[1]) < time.time() - _LONGEST_EXPORT_SECS
    has_lock = fs.is_local and not began
    if not (has_lock or is_old or patience.force):
        patience.outwait(f"the export in {path}", lambda: fs.exists(path))
    if began:
        fs.remove_tree(path)
    elif not exports.remove_hidden(path, patience.timeout_secs):
        raise ValueError(
            f"the export in {path} has not ended within {patience.timeout_secs:g} s; run this "
            "again, or raise --timeout-secs"
        )


def _settled(root: str, patience: Patience) -> _Tree:
    """The tree, once the exports that were under way in it have ended."""
    tree, fs = _Tree(root), paths.file_system(root)
    unfinished = set(tree.unfinished)
    if root in tree.exports and not paths.is_root(root):  # Its earlier attempts lie beside it.
        above = os.path.dirname(fs.resolve(root))
        unfinished.update(
            os.path.join(above, n) for n in fs.names_in(above) if exports.is_hidden(n)
        )
    for path in sorted(unfinished):
        _remove_unfinished(path, patience)
    return _Tree(root) if unfinished else tree


def erase(arguments: argparse.Namespace) -> int:
    folder = Place(arguments.folder, "the folder").folder
    names = [check_name(name) for name in dict.fromkeys(arguments.table)]
    secs = checks.number("--timeout-secs", arguments.timeout_secs, 0, 10**9)
    patience = Patience(secs, arguments.force)
    given = [paths.check("--export", path) for path in itertools.chain(*arguments.export)]
    wanted = Wanted(id_text.read_file(arguments.ids, arguments.strings, arguments.column))

    saves = stored_saves(folder)
    stored = {name for each in saves.values() for name in each.tables}
    trees = {root: _Tree(root) for root in [folder.path, *given]}
    for root in given:
        if not trees[root].exports and not trees[root].unfinished:
            raise checks.refuse("--export", "a SavedModel, or a folder that has some", root)
    has_exports = any(tree.exports for tree in trees.values())
    if not (folder.begun_steps() or trees[folder.path].exports):
        folder.choose(None)  # It says what is wrong with the folder.
    if has_exports:  # Without TensorFlow, this fails before anything has changed.
        from mxrec.serving import erasing as of_exports  # noqa: F401
    elif saves:
        _require_tables(names, stored, folder.path)

    found = np.zeros(len(wanted.ids), bool)
    for name in names:
        run = Erasing(folder, name, wanted, patience)
        run.run()
        found |= run.found
        done = f"erased {terminal.counted(int(run.found.sum()), 'id')} from"
        outcome = f"{done} {terminal.listed(run.steps)}" if run.steps else "no step has the ids"
        terminal.say(f"{checks.about(name)}{outcome}")
    others = {s.step for s, m in saves.items() if m.tables and not m.tables.keys() & set(names)}
    if others and stored & set(names):
        terminal.note(
            f"no such table is in {terminal.listed(others)}; if it had another name there, pass "
            "that as a --table too"
        )

    trees = {root: _settled(root, patience) for root in trees}
    places = {paths.file_system(e).resolve(e): e for t in trees.values() for e in t.exports}
    for export in sorted(places.values()):
        stored |= _erase_export(export, names, wanted, patience, found)
    if stored:
        _require_tables(names, stored, folder.path)
    _report(wanted, found, trees, set(places))
    return 0


def _require_tables(names: list[str], stored: set[str], folder: str) -> None:
    for name in names:
        if name not in stored:
            known = ", ".join(f'"{other}"' for other in sorted(stored)) or "no table"
            raise ValueError(f"{checks.about(name)}it is in no step of {folder}, which has {known}")


def _erase_export(
    export: str, names: list[str], wanted: Wanted, patience: Patience, found: np.ndarray
) -> set[str]:
    """Gives the export's tables, and notes in `found` the ids that it had."""
    from mxrec.serving import erasing

    lost = erasing.erase(export, names, wanted, patience.timeout_secs)
    for name, ids in lost.items():
        if ids is not None:
            found[wanted.numbers(ids)] = True
            outcome = (
                f"erased {terminal.counted(len(ids), 'id')} from" if len(ids) else "none is in"
            )
            terminal.say(f"{checks.about(name)}{outcome} the export {export}")
    if not lost.keys() & set(names):
        known = ", ".join(f'"{other}"' for other in lost) or "none"
        terminal.note(f"the export {export} has no such table; it has {known}")
    return set(lost)


def _report(wanted: Wanted, found: np.ndarray, trees: dict[str, _Tree], done: set[str]) -> None:
    absent = wanted.ids[~found]
    if len(absent):
        some = ", ".join(map(str, absent[:5].tolist())) + ", ..." * (len(absent) > 5)
        terminal.say(
            f"found nowhere: {len(absent):,} of {terminal.counted(len(found), 'id')} ({some})"
        )
    done = done | {paths.file_system(root).resolve(root) for root in trees}
    unsearched = sorted({path for tree in trees.values() for path in tree.unsearched})
    unsearched = [p for p in unsearched if paths.file_system(p).resolve(p) not in done]
    for path in unsearched[:_MOST_NOTES]:
        terminal.note(f"not searched, and may hold rows too: {path}")
    if len(unsearched) > _MOST_NOTES:
        terminal.note(f"not searched: {len(unsearched) - _MOST_NOTES:,} more of those")
