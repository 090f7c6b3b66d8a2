"""A job that leaves a folder with all that can hold an id."""

import shutil

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from tests.commands.stored import BIG
from tests.driver import Driver

DIM = 4
# A row throughout, one that is removed, a candidate throughout, and one that is only abandoned.
GOING = [BIG[0], BIG[1], BIG[30], BIG[31]]


class Trainer:
    """Two tables, of which "item" has admission candidates and accumulated gradients."""

    def __init__(self, sess, folder, max_to_keep=None, **arguments):
        self.sess, self.folder, self._random = sess, folder, np.random.RandomState(0)
        optimizer = mxrec.AdamOptimizer(0.1, accumulation_steps=2)
        self.item = Driver(sess, DIM, 64, optimizer, min_used_times=2, **arguments)
        self.user = Driver(sess, 2, 64, mxrec.AdagradOptimizer(0.1), name="user")
        self.tables = [self.item.table, self.user.table]
        self.saver = mxrec.EmbeddingTableSaver(self.tables, max_to_keep=max_to_keep)
        self._now = 1_700_000_000

    def train(self, ids):
        self._now += 3600
        self.item.step(ids, self._random.randn(len(ids), DIM), self._now)
        self.user.step([1, 2, len(ids)], self._random.randn(3, 2), self._now)

    def save(self, step, **options):
        return self.saver.save(self.sess, self.folder, step, **{"incremental": True, **options})

    def fill(self):
        """A whole step 1, the deltas 2 and 3, an abandoned 5, and a save that was killed."""
        self.train(2 * BIG[:12])
        self.train([*BIG[:12], BIG[30], BIG[32]])
        self.train(BIG[:6])
        self.save(1)
        self.item.remove(BIG[1:3])
        self.train([BIG[0], *2 * BIG[12:15]])
        self.save(2)
        self.train([BIG[0], BIG[31], BIG[31]])
        self.save(5)
        self.saver.load(self.sess, self.folder, 2)
        self.train(BIG[4:8])  # This delta does not name the ids.
        self.save(3)
        killed = self.folder / "mxrec-4"
        shutil.copytree(self.folder / "mxrec-1", killed)
        token = min(killed.glob("*.npy")).name[:16]
        (killed / "manifest.json").rename(killed / f"{token}.pending")
        return self


def session():
    return tf.Session(graph=tf.Graph())
