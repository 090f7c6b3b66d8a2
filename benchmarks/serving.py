"""How quick and small exports are, and how closely a server follows a trainer."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from pathlib import Path
from typing import Any, Callable, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from benchmarks import inputs, machine
from benchmarks.figures import Figure
from benchmarks.machine import seconds_of

_IDS_ASKED = 13_312
_PATTERNS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "random ids": inputs.ids_of,
    "multiples of 2³²": lambda numbers: numbers << 32,
    "ids in a row": lambda numbers: numbers,
}


class _Job:
    """A table that holds the ids of the numbers below `rows`, and is trained on fed ids."""

    def __init__(
        self, sess: tf.Session, rows: int, dim: int, pattern: str, disk: Path | None
    ) -> None:
        self.sess, self.ids_of = sess, _PATTERNS[pattern]
        self.ids = tf.placeholder(tf.int64, [None])
        below = 0 if disk is None else 9 * rows // 10
        on_top = max(rows - below, inputs.CHUNK)
        self.table = mxrec.get_embedding_table(
            "item", dim, on_top, ssd_vocabulary_size=below, ssd_data_path=disk
        )
        self.output = mxrec.embedding_lookup(self.table, self.ids)
        self._step = mxrec.SGDOptimizer(0.1).minimize(tf.reduce_sum(self.output))
        self._removal = self.table.remove(self.ids)
        self.saver = mxrec.EmbeddingTableSaver([self.table], max_to_keep=1)
        sess.run(mxrec.get_init_hashtable_op())
        for numbers in inputs.chunks(0, rows):
            self.train(numbers)

    def train(self, numbers: np.ndarray) -> None:
        self.sess.run(self._step, {self.ids: self.ids_of(numbers)})

    def remove(self, numbers: np.ndarray) -> None:
        self.sess.run(self._removal, {self.ids: self.ids_of(numbers)})

    def export(self, path: Path, **options: Any) -> Path:
        mxrec.export_saved_model(
            self.sess, path, {"ids": self.ids}, {"rows": self.output}, **options
        )
        return path

    def requests(self, rows: int, count: int) -> list[np.ndarray]:
        return list(self.ids_of(np.random.default_rng(0).integers(0, rows, (count, _IDS_ASKED))))


@contextlib.contextmanager
def _job(
    rows: int, dim: int = 16, pattern: str = "random ids", disk: Path | None = None
) -> Iterator[_Job]:
    with tf.Graph().as_default(), tf.Session() as sess:
        yield _Job(sess, rows, dim, pattern, disk)


def _binary_search(sess: tf.Session, keys: np.ndarray, rows: np.ndarray) -> Callable[..., Any]:
    """A lookup in sorted ids, in stock ops."""
    order, variables = np.argsort(keys), []
    for value in (keys[order], rows[order]):
        fed = tf.placeholder(value.dtype, value.shape)
        variables.append(tf.Variable(fed, use_resource=True))
        sess.run(variables[-1].initializer, {fed: value})
    ids, known = tf.placeholder(tf.int64, [None]), variables[0].read_value()
    places = tf.minimum(tf.searchsorted(known, ids), len(keys) - 1)
    places = tf.where_v2(tf.equal(tf.gather(known, places), ids), places, 0)
    return sess.make_callable(variables[1].sparse_read(places), [ids])


def export_lookups(scratch: Path, toy: bool) -> list[Figure]:
    """Lookups of 13,312 ids in an export of dimension 16, against a binary search in stock ops."""
    mxrec.init()
    cases = [*((2_000_000, pattern, 2) for pattern in _PATTERNS), (20_000_000, "random ids", 4)]
    figures = []
    for rows, pattern, target in [(1000, "random ids", 2)] if toy else cases:
        with _job(rows, pattern=pattern) as job:
            path, requests = job.export(scratch / "export"), job.requests(rows, 2 if toy else 60)
            keys, values = job.sess.run(job.table.export())
        with tf.Graph().as_default(), tf.Session() as sess:
            signature = tf.saved_model.load(sess, ["serve"], str(path)).signature_def[
                "serving_default"
            ]
            ours = sess.make_callable(
                signature.outputs["rows"].name, [signature.inputs["ids"].name]
            )
            theirs = _binary_search(sess, keys, values)
            np.testing.assert_array_equal(ours(requests[0]), theirs(requests[0]))
            ratios = []
            for _ in range(1 if toy else 5):
                taken = [
                    np.median([seconds_of(f, ids) for ids in requests]) for f in (theirs, ours)
                ]
                ratios.append(taken[0] / taken[1])
        case = f"{rows:,} rows, {pattern}"
        figures.append(Figure(case, "speed over a binary search", ratios, "×", at_least=target))
        shutil.rmtree(path)
    return figures


def export_sizes(scratch: Path, toy: bool) -> list[Figure]:
    """The bytes of exports of dimension 64, and the memory that making one takes."""
    mxrec.init()
    rows = 1000 if toy else 2_000_000
    case, sizes, peaks = f"{rows:,} rows", [], []
    with _job(rows, 64) as job:
        for quantize in (None, "int8"):
            before = machine.resident_bytes()
            machine.reset_peak()
            path = job.export(scratch / str(quantize), quantize=quantize)
            peaks.append(machine.peak_bytes() - before)
            sizes.append(sum(file.stat().st_size for file in path.rglob("*.*")))
    with _job(rows, 64, disk=scratch / "tier") as job:
        tiered = machine.most_anonymous_bytes(lambda: job.export(scratch / "tiered"))
    return [
        Figure(case, "bytes with int8, over float32", [sizes[1] / sizes[0]], "×", at_most=0.333),
        Figure(
            case, "extra memory, over the export's size", [peaks[0] / sizes[0]], "×", at_most=1.2
        ),
        Figure(case, "the same with a disk tier, less mapped files", [tiered / sizes[0]], "×"),
    ]


def _latencies(model: Any, requests: list[np.ndarray], meanwhile: Callable[[], Any]) -> list[float]:
    beside, taken = threading.Thread(target=meanwhile), []
    beside.start()
    while beside.is_alive() or not taken:
        taken.append(seconds_of(model.predict, ids=requests[len(taken) % len(requests)]))
    return taken


def following(scratch: Path, toy: bool) -> list[Figure]:
    """A LiveModel of dimension 16 that follows deltas, and answers requests of 13,312 ids."""
    mxrec.init()
    rows, delta, rounds = (1000, 50, 1) if toy else (2_000_000, 100_000, 8)
    folder, random, steps = scratch / "run", np.random.default_rng(0), iter(range(10**6))
    with _job(rows) as job:

        def save() -> int:
            job.train(random.choice(rows, delta, replace=False))
            step = next(steps)
            job.saver.save(job.sess, folder, step, incremental=True)
            return step

        save()
        path, requests = job.export(scratch / "export", updatable=True), job.requests(rows, 60)
        delays, usual, meanwhile = [], [], []
        with mxrec.serving.LiveModel(path, folder, 0.01 if toy else 1.0) as model:
            for _ in range(rounds):
                step, start = save(), time.perf_counter()
                while model.step != step:
                    time.sleep(0.01)
                delays.append(time.perf_counter() - start)
        with mxrec.serving.LiveModel(path, folder, None) as model:
            model.refresh()
            model.predict(ids=requests[0])
            for _ in range(rounds):
                save()
                usual += _latencies(model, requests, lambda: time.sleep(0 if toy else 1))
                meanwhile += _latencies(model, requests, model.refresh)
            served = model.predict(ids=requests[0])["rows"]
        np.testing.assert_array_equal(served, job.sess.run(job.output, {job.ids: requests[0]}))
    case = f"deltas of {delta:,} in {rows:,} rows"
    slowing = np.percentile(meanwhile, 99) / np.percentile(usual, 99)
    return [
        Figure(case, "from a save until it is served", delays, " s", at_most=2),
        Figure(case, "99th percentile meanwhile, over usual", [slowing], "×", at_most=2),
    ]


def churn(scratch: Path, toy: bool) -> list[Figure]:
    """A LiveModel's memory while each delta replaces 2,500 ids. Every hundredth save is whole."""
    # A LiveModel asks for this, but here the trainer is the first to use TensorFlow.
    os.environ.setdefault("TF_ONEDNN_USE_SYSTEM_ALLOCATOR", "1")
    mxrec.init()
    rows, replaced, deltas = (1000, 10, 2) if toy else (2_000_000, 2500, 1000)
    folder, taken = scratch / "run", []
    with _job(rows) as job:
        job.saver.save(job.sess, folder, 0)
        path, before = job.export(scratch / "export", updatable=True), machine.resident_bytes()
        with mxrec.serving.LiveModel(path, folder, None) as model:
            model.predict(ids=[0])
            fresh = max(machine.resident_bytes() - before, 1)
            for step in range(1, deltas + 1):
                numbers = np.arange((step - 1) * replaced, step * replaced)
                job.remove(numbers)
                job.train(numbers + rows)
                job.saver.save(job.sess, folder, step, incremental=step % 100 != 1 or step == 1)
                model.refresh()
                if step % 10 == 0 or toy:
                    taken.append(machine.resident_bytes() - before)
    case = f"{deltas:,} deltas in {rows:,} rows"
    return [
        Figure(case, "most memory, over a fresh export's", [max(taken) / fresh], "×", at_most=2)
    ]


def live_start(scratch: Path, toy: bool) -> list[Figure]:
    """The CPU time until a LiveModel of 40 tables has caught up and answered, against stock's."""
    mxrec.init()
    names, export = [f"t{number}" for number in range(2 if toy else 40)], scratch / "export"
    with tf.Graph().as_default(), tf.Session() as sess:
        tables = {n: mxrec.get_embedding_table(n, 4, 100, weights=[[1.0] * 4]) for n in names}
        ids = tf.placeholder(tf.int64, [None])
        rows = mxrec.embedding_lookup_many(tables, dict.fromkeys(tables, ids), training=False)
        score = tf.matmul(
            tf.concat(list(rows.values()), 1), tf.Variable(tf.ones([4 * len(rows), 1]))
        )
        sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])
        mxrec.export_saved_model(sess, export, {"ids": ids}, {"score": score}, updatable=True)
        mxrec.Saver().save(sess, scratch / "run/model", 1, write_meta_graph=False)

    def stock() -> None:
        with tf.Graph().as_default(), tf.Session() as sess:
            signatures = tf.saved_model.load(sess, ["serve"], str(export)).signature_def
            served = signatures["serving_default"]
            sess.run(served.outputs["score"].name, {served.inputs["ids"].name: [0]})

    def live() -> None:
        with mxrec.serving.LiveModel(export, scratch / "run", 3600) as model:
            assert model.predict(ids=[0])["score"] == 4 * len(names) and model.dense_step == 1

    def cpu_seconds(start: Callable[[], None]) -> float:
        before = time.process_time()
        start()
        return time.process_time() - before

    ratios = [cpu_seconds(live) / cpu_seconds(stock) for _ in range(1 if toy else 3)]
    case = f"{len(names)} tables of one row"
    return [Figure(case, "CPU time, over the stock loader's", ratios, "×", at_most=1.5)]
