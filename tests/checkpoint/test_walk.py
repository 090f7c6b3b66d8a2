"""A seeded walk over a folder's life, beside `tf.train.Saver` on variables with the same numbers.

Runs start, resume, restart, roll back and are killed. Two savers share the folder, a server follows
it, and commands erase from it and convert it. Set MXREC_WALK_MOVES for a longer walk.
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
import threading
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec import cli
from mxrec.format import manifest
from mxrec.format.folder import Folder
from mxrec.format.offline import erasing
from mxrec.io import connection
from tests.checkpoint import crashes
from tests.environment import newest_only

pytestmark = newest_only

MOVES = int(os.environ.get("MXREC_WALK_MOVES", "70"))
IDS, KEEP = 6, 3


class Twin:
    """A table, and a variable in which a zero stands for an id without a row."""

    def __init__(self, sess, name, root):
        self.sess, self.name, self.oracle = sess, name, str(root / name)
        self.table = mxrec.get_embedding_table(name, 1, IDS)
        self.variable = tf.Variable(tf.zeros([IDS]), name=name)
        self.stock = tf.train.Saver({name: self.variable}, max_to_keep=None)
        self.ids, self.values = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.float32, [1, 1])
        self.put, self.remove = (
            self.table.upsert(self.ids, self.values),
            self.table.remove(self.ids),
        )
        self.assign = tf.scatter_update(self.variable, self.ids, self.values[0])
        self.reset = [self.table.clear(), self.variable.initializer]
        self.saver = mxrec.EmbeddingTableSaver([self.table], max_to_keep=KEEP)
        self.erased = {}  # For each step, the ids that were erased since it was saved.

    def change(self, key, value):
        change = self.put if value else self.remove
        self.sess.run([change, self.assign], {self.ids: [key], self.values: [[value]]})

    def save_stock(self, step, **options):
        self.stock.save(self.sess, f"{self.oracle}/model", step, write_meta_graph=False, **options)
        self.erased[step] = []

    def stock_rows(self, step):
        rows = tf.train.load_variable(f"{self.oracle}/model-{step}", self.name)
        rows[self.erased[step]] = 0
        return rows.tolist()

    def rows(self, folder, step=None):
        keys, values = mxrec.read_table(folder, self.name, step)
        rows = np.zeros(IDS)
        rows[keys] = values[:, 0]
        return rows.tolist()


@contextlib.contextmanager
def killed_on_disk(folder, point):
    """Leaves the folder as it was before that call of the file system, if the scope got so far."""
    copy, turn = f"{folder}.copy", threading.RLock()

    def look(ordinal, *_):
        with turn:
            if ordinal == point:
                shutil.copytree(folder, copy)

    with crashes.watching(look):
        yield
    if os.path.exists(copy):
        shutil.rmtree(folder)
        os.rename(copy, folder)


@contextlib.contextmanager
def killed_at_a_url(folder, point):
    from fsspec.implementations.memory import MemoryFileSystem

    ordinals, request, copies = itertools.count(), connection.request, []
    turn = threading.RLock()

    def look(*arguments):
        with turn:
            if next(ordinals) == 2 * point:
                copies.append(dict(MemoryFileSystem.store))
            return request(*arguments)

    with mock.patch.object(connection, "request", look):
        yield
    for copy in copies:
        MemoryFileSystem.store.clear()
        MemoryFileSystem.store.update(copy)


class Walk:
    def __init__(self, sess, root, folder, killed, seed):
        self.sess, self.root, self.folder, self.killed = sess, root, folder, killed
        self.item, self.user = Twin(sess, "item", root), Twin(sess, "user", root)
        self.random, self.values = random.Random(seed), itertools.count(1)
        self.events = collections.Counter()
        self.step = 0
        self.line = []  # The steps of the run that saved last, and of those that it went on from.
        self.of_user = set()
        rows = {"rows": mxrec.embedding_lookup(self.item.table, self.item.ids, training=False)}
        rows["best"] = mxrec.top_k(self.item.table, [1.0], IDS)[1]
        sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])
        mxrec.export_saved_model(sess, root / "e", {"ids": self.item.ids}, rows, updatable=True)
        self.server = mxrec.serving.LiveModel(root / "e", folder, None)

    def train(self):
        self.step += self.random.choice([0, 1, 1, 1, 2])
        for twin in (self.item, self.user):
            twin.change(self.random.randrange(IDS), 0)
            twin.change(self.random.randrange(IDS), next(self.values))

    def save_item(self):
        incremental = self.random.random() < 0.7
        self.item.saver.save(self.sess, self.folder, self.step, incremental=incremental)

    def saved(self):
        self.item.save_stock(self.step)
        self.events["below the latest"] += bool(self.line) and self.step < self.line[-1]
        self.events["carried"] += self.step in self.of_user
        self.line = [*(step for step in self.line if step < self.step), self.step][-KEEP:]

    def save(self):
        self.train()
        self.save_item()
        self.saved()
        if self.random.random() < 0.4:
            self.user.saver.save(self.sess, self.folder, self.step, incremental=True)
            self.user.save_stock(self.step)
            self.of_user.add(self.step)
        self.assert_pruned()

    def kill(self):
        self.train()
        with self.killed(self.folder, self.random.randrange(40)):
            self.save_item()
        new, folder = self.sess.run(self.item.variable).tolist(), Folder(self.folder)
        if self.item.rows(self.folder) == new and mxrec.latest_step(self.folder) == self.step:
            self.saved()
            self.events["killed late"] += 1
        else:
            self.events["killed early"] += 1
            if folder.is_complete(self.step) and self.item.rows(self.folder, self.step) == new:
                # As TensorFlow's files would be, before its state file names them.
                self.item.save_stock(self.step, write_state=False)
            self.line = self.line[-1:]
        self.random.choice([self.resume, self.restart])()

    def resume(self, step=None):
        self.step = self.item.saver.load(self.sess, self.folder, step)
        latest = tf.train.latest_checkpoint(self.item.oracle)
        prefix = latest if step is None else f"{self.item.oracle}/model-{step}"
        self.item.stock.restore(self.sess, prefix)
        for key in self.item.erased[self.step]:
            self.sess.run(self.item.assign, {self.item.ids: [key], self.item.values: [[0]]})

    def erase(self):
        """It may be killed and run again. The trainer is not told, and goes on with the row."""
        twin, key = (
            self.random.choice([self.item, self.item, self.user]),
            self.random.randrange(IDS),
        )
        if twin is self.item or self.of_user:
            (self.root / "ids").write_text(str(key))
            command = ["erase", self.folder, "--table", twin.name, "--ids", str(self.root / "ids")]
            with self.killed(self.folder, self.random.randrange(150)):
                assert cli.main([*command, "--force"]) == 0
            assert cli.main([*command, "--force"]) == 0
            for keys in twin.erased.values():
                keys.append(key)
            self.events["erased"] += 1

    def convert(self):
        step, new = self.random.choice(Folder(self.folder).steps()), self.root / "converted"
        assert cli.main(["convert", self.folder, str(new), "--step", str(step)]) == 0
        for twin in [self.item, self.user][: 1 + (step in self.of_user)]:
            assert twin.rows(new) == twin.stock_rows(step)
        shutil.rmtree(new)
        self.events["converted"] += 1

    def roll_back(self):
        self.resume(self.random.choice(Folder(self.folder).steps()))

    def restart(self):
        self.sess.run(self.item.reset + self.user.reset)
        self.step = self.random.randrange(3)

    def assert_pruned(self):
        """Beyond the newest, only what a delta rests on is left, and no file without a manifest."""
        folder, used, bases = Folder(self.folder), set(), set()
        for step in folder.begun_steps():
            names = folder.fs.names_in(folder.step_folder(step))
            stored = [
                folder.read(f"{folder.step_folder(step)}/{name}", step)
                for name in names
                if name.endswith(".json")
            ]
            used.update(each.save.step for each in stored)
            bases.update(base.step for each in stored for base in each.bases())
            tokens = {name[:16] for name in names if name != manifest.NAME}
            assert tokens <= {each.save.token for each in stored}
        assert len(used - bases) <= KEEP

    def check(self):
        latest = int(tf.train.latest_checkpoint(self.item.oracle).rpartition("-")[2])
        assert mxrec.latest_step(self.folder) == latest
        assert self.item.rows(self.folder) == self.item.stock_rows(latest)
        steps = Folder(self.folder).steps()
        assert set(self.line) <= set(steps)
        self.of_user &= set(steps)
        for twin, own in [(self.item, steps), (self.user, self.of_user)]:
            for step in own:
                assert twin.rows(self.folder, step) == twin.stock_rows(step)
        if self.random.random() < 0.6:
            assert self.server.refresh() == latest
            served, rows = self.server.predict(ids=list(range(IDS))), self.item.stock_rows(latest)
            assert served["rows"][:, 0].tolist() == rows
            best = [key if rows[key] else -1 for key in np.argsort(rows)[::-1]]
            assert served["best"].tolist() == best


@pytest.mark.parametrize("place", ["disk", "url"])
def test_a_folder_gives_what_tensorflows_saver_gives(native_sess, tmp_path, monkeypatch, place):
    monkeypatch.setattr(erasing, "GRACE_SECS", 0)
    folder, killed = {
        "disk": (str(tmp_path / "ckpt"), killed_on_disk),
        "url": (f"memory://{tmp_path.name}/ckpt", killed_at_a_url),
    }[place]
    walk = Walk(native_sess, tmp_path, folder, killed, seed=place)
    moves = [walk.save] * 5 + [walk.kill] * 3 + [walk.resume, walk.roll_back, walk.restart]
    moves += [walk.erase, walk.erase, walk.convert]
    with walk.server:
        for move in [walk.save, *walk.random.choices(moves, k=MOVES)]:
            move()
            walk.check()
    assert len(+walk.events) == 6, walk.events
