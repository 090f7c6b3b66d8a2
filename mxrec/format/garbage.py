"""Garbage collection: removes old steps, and what saves have left that nothing needs.

A manifest is gone from the disk before its data goes, and a delta before its base. So wherever
this is killed, each step that is still complete still loads. A failure costs only space, and is
only logged.

Nothing goes while `mxrec erase` is at work. At a URL that may begin at any time, so its mark is
looked for again after a decision has been made, and before it is acted on.
"""

from __future__ import annotations

import logging
import os
from typing import Callable, NamedTuple

from mxrec.format import erasure, manifest
from mxrec.format.folder import Folder
from mxrec.format.listing import Listing, Step
from mxrec.format.manifest import Save
from mxrec.io.failures import or_warn
from mxrec.io.file_system import Subfolder

_LOG = logging.getLogger("mxrec")


class Policy(NamedTuple):
    """Which manifests go, unless they are being read or a delta that stays rests on them.

    Second manifests that no pointer names always do.

    Attributes:
      saved: a step that stays in any case.
      max_to_keep: the steps beyond so many of the newest go.
      prune_pairs: a step goes with its second manifest.
    """

    saved: int | None = None
    max_to_keep: int | None = None
    prune_pairs: bool = False


def collect(listing: Listing, policy: Policy | None) -> None:
    """Without a policy, it removes only leftovers. The caller must hold the folder's lock."""
    folder = listing.folder
    with or_warn(f"remove old steps and leftovers from {folder.path}"):
        if not _has_garbage(listing, policy) or erasure.is_under_way(folder):
            return
        # At a URL, another job's save may be under way. Without its pending file it cannot commit.
        steps = _own_steps(listing)
        folder.fs.remove(*(os.path.join(s.path, name) for s in steps for name in s.pending))
        with folder.fs.listing(folder.path):
            listing = Listing(folder, anew=True)
            if policy is not None:
                with or_warn(f"remove old steps from {folder.path}"):
                    pointers = listing.pointers()
                    folder.fs.remove(*(path for path, save in pointers.items() if save is None))
                    _visit_old(listing, policy, lambda step, name: _withdraw(listing, step, name))
            for step in _own_steps(listing):
                with or_warn(f"remove leftovers from {step.path}"):
                    if not (step.leftovers() and erasure.is_under_way(folder)):
                        sweep(folder, step)
            # A store's listing does not show a folder that has no file.
            for number in set(folder.begun_steps()) - listing.steps.keys():
                if not folder.fs.is_local:
                    folder.fs.remove_empty_folder(folder.step_folder(number))
            for number in _stale_marks(listing):
                folder.fs.remove(folder.abandoned_path(number))


def release(folder: Folder, save: Save) -> None:
    """Ends a save's claim and removes its files unless they were published, in few requests."""
    with or_warn(f"remove leftovers from {folder.step_folder(save.step)}"):
        folder.fs.remove(folder.pending_path(save))
        sweep(folder, Step(folder, save.step, Subfolder(None)))


def _has_garbage(listing: Listing, policy: Policy | None) -> bool:
    """It reads only what has changed since the last save, and most saves find none."""
    if any(s.pending or not s.names or s.leftovers() for s in _own_steps(listing)):
        return True
    if policy is None:
        return False
    found: list[str] = []

    def note(_: Step, name: str) -> bool:
        found.append(name)
        return False

    try:
        _visit_old(listing, policy, note)
        return bool(found or None in listing.pointers().values() or _stale_marks(listing))
    except ValueError:
        return True


def _own_steps(listing: Listing) -> list[Step]:
    """A link to a step that lies elsewhere is the user's own."""
    return [step for step in listing.steps.values() if not step.entry.is_link]


def _stale_marks(listing: Listing) -> set[int]:
    complete = {number for number, step in listing.steps.items() if step.is_complete}
    return listing.folder.abandoned_steps() - complete


def _old_manifests(listing: Listing, policy: Policy) -> set[tuple[int, str]]:
    old: set[tuple[int, str]] = set()
    if policy.max_to_keep is not None:
        abandoned = listing.folder.abandoned_steps()
        complete = [number for number, step in listing.steps.items() if step.is_complete]
        by_age = sorted(complete, key=lambda number: (number not in abandoned, number))
        old.update((n, manifest.NAME) for n in by_age[: -policy.max_to_keep] if n != policy.saved)
    kept = [save for step in listing.steps.values() for save in step.kept]
    for save in set(kept).difference(listing.pointers().values() if kept else ()):
        old.add((save.step, save.kept_name()))
        step = listing.steps[save.step]
        if policy.prune_pairs and step.is_complete and step.summary(manifest.NAME).save == save:
            old.add((save.step, manifest.NAME))
    return old


def _visit_old(listing: Listing, policy: Policy, withdraw: Callable[[Step, str], bool]) -> None:
    """Calls `withdraw`, which says if it removed it, on each old manifest that no delta needs."""
    old = _old_manifests(listing, policy)
    of_steps: set[Save | None] = set()  # What the manifests that stay rest on.
    of_kept: set[Save | None] = set()
    for number, step in sorted(listing.steps.items(), reverse=True) if old else ():
        for name in step.manifests:
            is_old = (number, name) in old and not step.entry.is_link
            try:
                summary = step.summary(name)
            except ValueError:
                if not is_old:
                    raise  # Nobody can tell what it rests on.
                withdraw(step, name)
                continue
            is_own = name == manifest.NAME
            # For a second manifest, another second manifest will do as a base.
            is_needed = summary.save in of_steps or (
                summary.save in of_kept and not (is_own and summary.save in step.kept)
            )
            if not (is_old and not is_needed and withdraw(step, name)):
                (of_steps if is_own else of_kept).update(summary.bases.values())


def _withdraw(listing: Listing, step: Step, name: str) -> bool:
    fs, path = listing.folder.fs, os.path.join(step.path, name)
    try:
        step.summary(name)
    except ValueError as error:
        _LOG.warning("max_to_keep leaves %s alone: %s", listing.folder.describe(step.number), error)
        return False
    if erasure.is_under_way(listing.folder):
        return False
    with fs.unread(path) as is_unread:
        if is_unread:
            fs.remove(path)
            fs.sync(step.path)
            listing.list_again(step.number)
    return is_unread


def sweep(folder: Folder, step: Step) -> None:
    """Removes a step's leftovers, and its folder if that leaves nothing."""
    leftovers = step.leftovers()
    if leftovers:
        folder.fs.sync(step.path)
        folder.fs.remove(*(os.path.join(step.path, n) for n in leftovers if n.endswith(".npy")))
        for name in leftovers:  # A writer of attachments may have left a folder of its own.
            if not name.endswith(".npy"):
                folder.fs.remove_tree(os.path.join(step.path, name))
    if len(leftovers) == len(step.names):
        folder.fs.remove_empty_folder(step.path)
