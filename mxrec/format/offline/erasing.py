"""Takes ids out of every save of a folder, beside a job that may go on saving into it.

Saves that rest on one another are replaced together, one such chain after another:

1. The files of the new saves are written, without the folder's lock (see `erasure`).
2. Under the lock, each new save takes the old one's names, the oldest first. The old one keeps a
   second manifest, as the deltas that have not had their turn rest on it.
3. The old saves go, the newest first.

So wherever this is killed, every step loads, with the ids or without them.
"""

from __future__ import annotations

import contextlib
import logging
import os
import time
from typing import Callable, Iterator, NamedTuple, Sequence

from mxrec.config import checks
from mxrec.format import erasure, garbage, manifest, prefixes, writing
from mxrec.format.folder import Folder
from mxrec.format.listing import Listing
from mxrec.format.manifest import Manifest, Save
from mxrec.format.offline.rewriting import Change, Rewriter
from mxrec.format.offline.searching import Wanted
from mxrec.io import connection, progress
from mxrec.io.failures import or_warn

_LOG = logging.getLogger("mxrec")

# Time for a save that has looked for the mark, and found none, to act on that.
GRACE_SECS = 1.0
POLL_SECS = 0.5
# Each round takes in what a job has saved during the one before.
_ROUNDS = 5
_CLAIM = ".erase.pending"


class Patience(NamedTuple):
    """How to treat the work of others that has not ended.

    Attributes:
      force: where no lock tells whether such work goes on, take it for killed.
    """

    timeout_secs: float
    force: bool

    def outwait(self, what: str, is_there: Callable[[], bool]) -> None:
        deadline, has_told = time.monotonic() + self.timeout_secs, False
        while is_there():
            if time.monotonic() >= deadline:
                raise ValueError(
                    f"{what} has not ended within {self.timeout_secs:g} s. If it goes on, run "
                    "again or raise --timeout-secs; if its job was killed, pass --force"
                )
            if not has_told:
                has_told = True
                _LOG.warning(
                    "waiting for %s; if its job was killed, pass --force", checks.printable(what)
                )
            time.sleep(POLL_SECS)


def stored_saves(folder: Folder) -> dict[Save, Manifest]:
    """Every save that has a manifest of either kind, each after those that it rests on."""
    saves = {}
    with folder.fs.listing(folder.path):
        listing = Listing(folder, anew=True)
    for number, step in sorted(listing.steps.items()):
        for path in (os.path.join(step.path, name) for name in step.manifests):
            with _readable(folder, number):
                try:
                    stored = manifest.read(path, number)
                except (ValueError, FileNotFoundError):
                    if folder.fs.exists(path):
                        raise
                    continue  # A save has removed it, before it could know of an erase.
            saves[stored.save] = stored
    return saves


@contextlib.contextmanager
def _readable(folder: Folder, step: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"{error}. The ids may still be in that step, so mend or delete "
            f"{folder.step_folder(step)}, and run this again"
        ) from None


def _chains(saves: dict[Save, Manifest]) -> list[list[Manifest]]:
    """The saves in sets that no delta joins, each in order. The newest set comes first."""
    chain_of: dict[Save, list[Manifest]] = {}
    for stored in saves.values():
        joined = {id(chain_of[base]): chain_of[base] for base in stored.bases() & chain_of.keys()}
        chain, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
        for each in [*(each for other in others for each in other), stored]:
            chain.append(each)
            chain_of[each.save] = chain
    distinct = {id(chain): chain for chain in chain_of.values()}
    chains = [sorted(chain, key=lambda stored: stored.save) for chain in distinct.values()]
    return sorted(chains, key=lambda chain: chain[-1].save, reverse=True)


class Erasing:
    """One run, for one table of one folder.

    Attributes:
      steps: those that it has rewritten.
      found: for each wanted id, whether a save has named it.
    """

    def __init__(self, folder: Folder, name: str, wanted: Wanted, patience: Patience) -> None:
        self._folder, self._fs, self._name, self._patience = folder, folder.fs, name, patience
        self._rewriter = Rewriter(folder, name, wanted)
        self._written: dict[Save, bytes] = {}  # The manifests of the new saves.
        self.steps: set[int] = set()
        self.found = self._rewriter.found

    def run(self) -> None:
        self._outwait_saves()
        with erasure.marked(self._folder, self._patience.timeout_secs) as self._mark:
            if not self._fs.is_local:
                time.sleep(GRACE_SECS)
            for _ in range(_ROUNDS):
                self._remove_leftovers()
                if not self._replace_all():
                    return
        raise ValueError(
            f"{checks.about(self._name)}a job keeps saving these ids into {self._folder.path}; "
            "call remove on its table and let it save, or stop it, and run this again"
        )

    def _replace_all(self) -> bool:
        """Gives whether there was anything to replace."""
        latest, saves = Folder(self._folder.path).newest(), stored_saves(self._folder)
        total = sum(map(self._rewriter.bytes_to_search, saves.values()))
        with progress.bar(f"searching {self._name}", total) as advance:
            changes = self._search(list(saves.values()), advance)
        total = sum(change.nbytes for change in changes if change.new not in saves)
        with progress.bar(f"rewriting {self._name}", total) as advance:
            for chain in _chains(saves):
                of_chain = self._search(chain, advance)
                if of_chain:
                    is_latest = any(change.new.step == latest for change in of_chain)
                    self._replace(of_chain, saves, is_latest, advance)
        return bool(changes)

    def _search(self, saves: Sequence[Manifest], advance: progress.Advance) -> list[Change]:
        changes = []
        for stored in saves:
            with _readable(self._folder, stored.save.step):
                change = self._rewriter.search(stored, advance)
            path = self._folder.step_folder(stored.save.step)
            if change and self._fs.is_local and os.path.islink(path):
                raise ValueError(
                    f"{path} is a link, and another folder may rest on the step that it leads to; "
                    "put a copy in its place, and erase the ids from both folders"
                )
            changes += [change] if change else []
        return changes

    def _replace(
        self,
        changes: list[Change],
        saves: dict[Save, Manifest],
        is_latest: bool,
        advance: progress.Advance,
    ) -> None:
        first = changes[0].old.save
        done: list[Change] = []
        with contextlib.ExitStack() as claims:
            for change in changes:
                self._write(change, saves, claims, advance)
            if is_latest:
                self._mark.renew(replacing=True)
                time.sleep(GRACE_SECS)
            with self._locked():
                while True:  # A job may have added deltas, at a URL even during the last round.
                    self._outwait_saves()
                    saves = stored_saves(self._folder)
                    chains = [c for c in _chains(saves) if first in (each.save for each in c)]
                    replaced = {change.new for change in done}
                    changes = self._search(chains[0] if chains else [], lambda _: None)
                    changes = [change for change in changes if change.new not in replaced]
                    if not changes:
                        break
                    pointers = self._pointers()
                    for change in changes:
                        self._write(change, saves, claims, advance)
                        self._commit(change, saves, pointers.get(change.old.save, []))
                    done += changes
                for change in sorted(done, key=lambda change: change.new, reverse=True):
                    self._fs.remove(self._folder.kept_path(change.old.save))
                    self._fs.sync(self._folder.step_folder(change.new.step))
                self._mark.renew(replacing=False)
        for change in done:
            self.steps.add(change.new.step)
            self._remove_files(change.old.save)

    def _claim(self, save: Save) -> str:
        return os.path.join(self._folder.step_folder(save.step), save.token + _CLAIM)

    def _write(
        self,
        change: Change,
        saves: dict[Save, Manifest],
        claims: contextlib.ExitStack,
        advance: progress.Advance,
    ) -> None:
        new = change.new
        if new in self._written:
            return
        self._mark.renew()
        claims.callback(self._release, new)
        self._fs.write(self._claim(new), b"")
        if new in saves:  # A killed run has come so far.
            self._written[new] = saves[new].encode()
        else:
            with _readable(self._folder, new.step):
                self._written[new] = self._rewriter.write(change, advance)

    def _release(self, new: Save) -> None:
        """Ends the claim to a new save's files, and removes them unless they were committed."""
        self._written.pop(new, None)
        folder = Folder(self._folder.path)
        with or_warn(f"remove leftovers from {folder.path}"), connection.impatient():
            self._fs.discard_unsent(os.path.join(folder.step_folder(new.step), new.token))
            if self._mark.is_own():
                self._fs.remove(self._claim(new))
                if folder.find(new) is None:
                    self._remove_files(new)

    def _remove_files(self, save: Save) -> None:
        path = self._folder.step_folder(save.step)
        names = [name for name in self._fs.names_in(path) if name.startswith(f"{save.token}.")]
        self._fs.remove(*(os.path.join(path, name) for name in names))
        self._fs.sync(path)

    def _pointers(self) -> dict[Save, list[str]]:
        found: dict[Save, list[str]] = {}
        for path in prefixes.pointers(self._folder):
            with contextlib.suppress(ValueError):  # It leads to no save as it is.
                found.setdefault(prefixes.read_pointer(path), []).append(path)
        return found

    def _commit(self, change: Change, saves: dict[Save, Manifest], pointers: list[str]) -> None:
        folder, fs, old, new = Folder(self._folder.path), self._fs, change.old.save, change.new
        lost = ValueError(
            f"a job has removed the new files of {folder.describe(new.step)}, as one on an older "
            "mxrec would; stop it, and run this again"
        )
        if not fs.exists(self._claim(new)):
            raise lost

        def put(path: str, data: bytes) -> None:
            self._mark.check()
            if not fs.commit(self._claim(new), path, data):
                raise lost

        is_kept = fs.exists(folder.kept_path(old))
        # One that no pointer names would tell a follower that the step has lost its variables.
        stays_kept = pointers or not (new in saves or folder.holds(old))
        if is_kept and stays_kept and not fs.exists(folder.kept_path(new)):
            put(folder.kept_path(new), self._written[new])
        for pointer in pointers if is_kept else ():
            put(pointer, prefixes.encode_pointer(new))
        if folder.holds(old):
            if not is_kept:
                fs.copy(folder.manifest_path(old.step), folder.kept_path(old))
            put(folder.manifest_path(old.step), self._written[new])

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        path, secs = self._folder.path, self._patience.timeout_secs
        with self._fs.locked(os.path.join(path, writing.FOLDER_LOCK), secs) as is_held:
            if not is_held:
                raise ValueError(
                    f"a save has held {path} for over {secs:g} s; run this again, or raise "
                    "--timeout-secs"
                )
            yield

    def _pending(self) -> list[str]:
        steps = Listing(self._folder, anew=True).steps.values()
        return [os.path.join(s.path, n) for s in steps if not s.entry.is_link for n in s.pending]

    def _outwait_saves(self) -> None:
        """At a URL, waits for the saves that are under way now. On a disk the lock does that."""
        for path in () if self._fs.is_local else self._pending():
            if self._patience.force and not path.endswith(_CLAIM):
                self._fs.remove(path)
            elif not path.endswith(_CLAIM):
                what = f"the save in {os.path.dirname(path)}"
                self._patience.outwait(what, lambda: self._fs.exists(path))  # noqa: B023

    def _remove_leftovers(self) -> None:
        """Those of killed saves and of killed runs of this. No manifest says what they hold."""
        with self._locked():
            self._outwait_saves()
            self._mark.renew()
            self._fs.remove(
                *(p for p in self._pending() if self._fs.is_local or p.endswith(_CLAIM))
            )
            with self._fs.listing(self._folder.path):
                for step in Listing(self._folder, anew=True).steps.values():
                    if not step.entry.is_link:
                        garbage.sweep(self._folder, step)
