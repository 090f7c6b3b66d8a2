"""How saves, loads, exports and checks grow with the job, and how long a save pauses training."""

from __future__ import annotations

import contextlib
import io
import shutil
import time
from pathlib import Path
from typing import Iterator

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from benchmarks import inputs, machine
from benchmarks.figures import Figure
from benchmarks.machine import seconds_of
from mxrec import cli

_BATCH = 500_000


class _Job:
    """Tables that Adam trains on fed ids, in a session."""

    def __init__(self, sess: tf.Session, count: int, rows: int, dim: int) -> None:
        self.sess, self.ids = sess, tf.placeholder(tf.int64, [None])
        tables = [mxrec.get_embedding_table(f"t{n}", dim, rows) for n in range(count)]
        self.output = tf.add_n([mxrec.embedding_lookup(table, self.ids) for table in tables])
        self._step = mxrec.AdamOptimizer().minimize(tf.reduce_sum(self.output))
        self.saver = mxrec.EmbeddingTableSaver(tables)
        sess.run(mxrec.get_init_hashtable_op())

    def train(self, numbers: np.ndarray) -> None:
        for start in range(0, len(numbers), _BATCH):
            self.sess.run(self._step, {self.ids: inputs.ids_of(numbers[start : start + _BATCH])})


@contextlib.contextmanager
def _job(count: int, rows: int, dim: int) -> Iterator[_Job]:
    with tf.Graph().as_default(), tf.Session() as sess:
        job = _Job(sess, count, rows, dim)
        job.train(np.arange(rows))
        yield job


def many_tables(size: int, folder: Path) -> dict[str, float]:
    with _job(size, 100, 4) as job, tf.Session() as fresh:
        return {
            "first save": seconds_of(job.saver.save, job.sess, folder, 1),
            "first load": seconds_of(job.saver.load, fresh, folder),
        }


def export(size: int, folder: Path) -> dict[str, float]:
    with _job(size, 100, 4) as job:
        signature = {"ids": job.ids}, {"rows": job.output}
        return {"export": seconds_of(mxrec.export_saved_model, job.sess, folder, *signature)}


def delta(size: int, folder: Path) -> dict[str, float]:
    with _job(1, size, 1) as job:
        job.saver.save(job.sess, folder, 1)
        job.train(np.arange(size))
        job.saver.save(job.sess, folder, 2, incremental=True)
        return {"load": seconds_of(job.saver.load, job.sess, folder)}


def chain(size: int, folder: Path) -> dict[str, float]:
    with _job(1, 20_000, 16) as job:
        for step in range(size):
            job.train(np.random.default_rng(step).choice(20_000, 5000))
            job.saver.save(job.sess, folder, step, incremental=True)
    with contextlib.redirect_stdout(io.StringIO()):
        return {"mxrec verify": seconds_of(cli.main, ["verify", str(folder)])}


def tenfold(scratch: Path, toy: bool, rounds: int) -> Iterator[Figure]:
    for case, measure, size in [
        ("tables", many_tables, 1 if toy else 26),
        ("tables", export, 1 if toy else 13),
        ("rows in a delta", delta, 100 if toy else 2_000_000),
        ("steps in a chain", chain, 1 if toy else 10),
    ]:
        found = []
        for each in [size, *[size, 10 * size] * rounds]:  # The first only warms up.
            found.append(measure(each, scratch / "run"))
            shutil.rmtree(scratch / "run")
        for name in found[0]:
            ratios = [large[name] / small[name] for small, large in zip(found[1::2], found[2::2])]
            yield Figure(f"{10 * size:,} {case}, over {size:,}", name, ratios, "×", at_most=12)


def pause(scratch: Path, rows: int, rounds: int) -> Iterator[Figure]:
    random, steps = np.random.default_rng(0), iter(range(10**6))
    with _job(1, rows, 16) as job:
        saver = mxrec.EmbeddingTableSaver(mxrec.get_existing_tables(), max_to_keep=1)
        for case, incremental in (("a whole save", False), ("a delta of 5% of the rows", True)):
            ratios, memory = [], []
            for _ in range(rounds):
                taken = []
                for wait in (True, False):
                    saver.save(job.sess, scratch, next(steps))
                    job.train(random.choice(rows, rows // 20, replace=False))
                    before, start = machine.resident_bytes(), time.perf_counter()
                    machine.reset_peak()
                    future = saver.save(
                        job.sess, scratch, next(steps), incremental=incremental, wait=wait
                    )
                    taken.append(time.perf_counter() - start)
                while not future.done():
                    job.train(random.zipf(1.05, 100_000) % rows)
                future.result()
                ratios.append(taken[1] / taken[0])
                memory.append((machine.peak_bytes() - before) / 1e6)
            yield Figure(case, "pause with wait=False, over waiting", ratios, "×", at_most=0.2)
            yield Figure(case, "extra memory while training goes on", memory, " MB")


def growth(scratch: Path, toy: bool) -> list[Figure]:
    """Saves, loads, exports and checks at ten times the size, and `wait=False`."""
    mxrec.init()
    rounds = 1 if toy else 3
    return [*tenfold(scratch, toy, rounds), *pause(scratch, 1000 if toy else 4_000_000, rounds)]
