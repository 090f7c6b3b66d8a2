"""Opens a step for reading, beside a job that goes on saving into its folder."""

from __future__ import annotations

import contextlib
import itertools
import os
from typing import Any, Callable, Iterator, NamedTuple, TypeVar

from mxrec.format import erasure, prefixes
from mxrec.format.folder import Folder, check_step
from mxrec.format.manifest import Manifest
from mxrec.io import paths

T = TypeVar("T")

# How often a reader starts again because its files went, as they can where there are no locks.
ATTEMPTS = 20


class Opened(NamedTuple):
    folder: Folder
    manifest: Manifest
    path: str  # The manifest's.

    @property
    def step(self) -> int:
        return self.manifest.save.step

    def has_gone(self) -> bool:
        """Whether a save has removed or replaced it since, or an erase may be replacing a base."""
        try:
            if erasure.is_under_way(self.folder):
                return True
            return Folder(self.folder.path).read(self.path, self.step).save != self.manifest.save
        except (ValueError, OSError):
            return not self.folder.fs.exists(self.path)


class Place:
    """What a user names to read from: a checkpoint folder, or the prefix of `mxrec.Saver`."""

    def __init__(self, path: Any, what: str = "save_path") -> None:
        self.path = paths.check(what, path)
        self.is_prefix = prefixes.is_prefix(self.path)
        self.folder = prefixes.folder_of(self.path) if self.is_prefix else Folder(self.path, what)

    def steps(self) -> list[int]:
        """The complete steps, the newest last."""
        if not self.is_prefix:
            return self.folder.by_age()
        found = prefixes.tables_of(self.path)
        return [] if found is None else [found[0]]

    def choose(self, step: Any) -> tuple[int, str]:
        """The step that a user's `global_step` means, and its manifest's path."""
        if not self.is_prefix:
            chosen = self.folder.choose(step)
            return chosen, self.folder.manifest_path(chosen)
        found = prefixes.tables_of(self.path)
        if found is None:
            raise ValueError(
                f"the checkpoint {self.path} has variables and no tables, as a plain "
                'tf.train.Saver leaves it; to start the tables empty, pass missing="empty"'
            )
        if step is not None and check_step(step) != found[0]:
            raise ValueError(f"the checkpoint {self.path} is of step {found[0]}, not of {step}")
        return found

    @contextlib.contextmanager
    def open(self, step: Any) -> Iterator[Opened]:
        """A step that no save removes while the scope lasts."""
        for _ in range(ATTEMPTS):
            chosen, path = self.choose(step)
            with self.folder.fs.reading(path) as held:
                if held:
                    try:
                        manifest = self.folder.reread(path, chosen)
                    except (ValueError, OSError):
                        if self.folder.fs.exists(path):
                            raise
                        continue
                    yield Opened(self.folder, manifest, path)
                    return
        raise ValueError(
            f"{path} is missing; a checkpoint's tables are in the folders mxrec-STEP beside it, "
            "so copy those along with it"
        )

    def read(self, step: Any, read: Callable[[Opened], T]) -> T:
        """Calls `read` on a step, and again on what has taken its place if it goes meanwhile."""
        attempts = itertools.count(1)
        while True:
            with self.open(step) as opened:
                try:
                    return read(opened)
                except (ValueError, OSError):
                    if next(attempts) == ATTEMPTS or not opened.has_gone():
                        raise
            self.folder = Folder(self.folder.path)  # The manifests that it has read may be old.


def latest_step(save_path: str | os.PathLike[str]) -> int | None:
    """The step that was saved last in a checkpoint folder, or None if there is none.

    It need not be the highest. For a prefix that `mxrec.Saver` gave, it is that checkpoint's step.
    It needs neither TensorFlow nor `mxrec.init`.

    Args:
      save_path: the folder or prefix, as a path or a URL.

    Returns:
      The step, or None.

    Raises:
      ValueError: the path is that of a file, or the prefix's files are damaged.
      OSError: the disk or the server failed, so that it cannot be told.

    >>> mxrec.latest_step("ckpt") is None
    True
    """
    place = Place(save_path)
    return next(iter(place.steps()), None) if place.is_prefix else place.folder.newest()
