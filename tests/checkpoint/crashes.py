"""Stops a save at a chosen call to the file system."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import sys
import threading
from unittest import mock

from mxrec import cli
from mxrec.checkpoint import latest_step, manager, read_table
from mxrec.embedding.table.shards import live_contents
from mxrec.embedding.table.table import inner_of
from tests.checkpoint import jobs

CALLS = ("mkdir", "write", "fsync", "replace", "unlink", "rmdir")
# The step to save, and whether as a delta, in a folder with a whole step 1 and a delta 2.
SAVES = {"whole": (3, False), "delta": (3, True), "replacing": (2, False)}


@contextlib.contextmanager
def watching(before):
    """Calls `before(ordinal, name, arguments)` ahead of each of `CALLS`."""
    ordinals = itertools.count()

    def wrap(name, real):
        def call(*arguments, **keywords):
            before(next(ordinals), name, arguments)
            return real(*arguments, **keywords)

        return call

    with mock.patch.multiple(os, **{name: wrap(name, getattr(os, name)) for name in CALLS}):
        yield


def moments_of(save, folder, copies):
    """Copies of the folder as a kill would leave it, wherever a save has changed it."""
    found, busy = {}, threading.RLock()
    copying = False

    def copy(*_):
        nonlocal copying
        with busy:
            listing = tuple(
                (name, (folder / name).stat().st_size) for name in jobs.names_in(folder)
            )
            if not copying and listing not in found:
                copying, found[listing] = True, copies / str(len(found))
                shutil.copytree(folder, found[listing])
                copying = False

    def after_calls(frame, event, argument):  # TensorFlow's writes do not pass through `os`.
        if event == "return" and frame.f_code.co_filename.endswith("file_io.py"):
            copy()

    sys.setprofile(after_calls)
    try:
        with watching(copy):
            save()
    finally:
        sys.setprofile(None)
    copy()
    return list(found.values())


class Scene:
    """A job that has trained on since its last save, and can be put back there."""

    def __init__(self, job, root, kind):
        self.job, self.folder, self._original = job, root / "ckpt", root / "original"
        self.step, self._incremental = SAVES[kind]
        for step in (1, 2):
            job.train(step)
            job.save(self._original, step, incremental=True)
        self.old = job.bits()
        self.reset()
        self.new = job.bits()
        assert self.new != self.old

    def reset(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self._original, self.folder)
        self.job.load(self.folder)
        self.job.train(3, 4)
        self.job.evict()

    def save(self):
        self.job.save(self.folder, self.step, incremental=self._incremental)

    def count_calls(self):
        calls = []
        with watching(lambda *call: calls.append(call)):
            self.save()
        self.reset()
        return len(calls)

    def check(self):
        """Whether the `"old"` or the `"new"` step is there. Checks it, and the next save."""
        outcome = latest_step(self.folder), jobs.bits_of(*read_table(self.folder, "item"))
        assert outcome in [(2, self.old), (self.step, self.new)]
        assert self._verifies()
        self.job.save(self.folder, 4, incremental=True)
        assert jobs.bits_of(*read_table(self.folder, "item")) == self.new
        for step_folder in self.folder.iterdir():
            token = json.loads((step_folder / "manifest.json").read_text())["token"]
            assert {path.name.split(".")[0] for path in step_folder.iterdir()} <= {
                "manifest",
                token,
            }
        self.reset()
        return "old" if outcome[1] == self.old else "new"

    def _verifies(self):
        with contextlib.redirect_stdout(sys.stderr):
            return cli.main(["verify", str(self.folder)]) == 0


def _save_until_killed(scene, point):
    def kill(ordinal, name, arguments):
        if ordinal == point:
            os.kill(os.getpid(), signal.SIGKILL)

    # A session does not work in a forked child, but the table that it holds does.
    contents = live_contents([inner_of(scene.job.table)], scene.job.sess)
    child = os.fork()
    if child == 0:
        try:
            with mock.patch.object(manager, "live_contents", lambda *_: contents), watching(kill):
                scene.save()
        finally:
            os._exit(1)
    _, status = os.waitpid(child, 0)
    assert os.WIFSIGNALED(status) and os.WTERMSIG(status) == signal.SIGKILL, (point, status)


def kill_saves(root, kills):
    """Each kind of save, with what it left when killed. It forks, so it needs its own process."""
    outcomes = []
    for kind in SAVES:
        with jobs.job(max_to_keep=1, **jobs.CHURN) as job:
            scene = Scene(job, root / kind, kind)
            calls = scene.count_calls()
            for point in [0, *random.Random(kind).sample(range(calls), kills), calls - 1]:
                _save_until_killed(scene, point)
                outcomes.append([kind, scene.check()])
    return outcomes
