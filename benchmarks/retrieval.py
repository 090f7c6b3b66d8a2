"""How quick exact top-k is, in a table and in its exports, and how much sampling adds to a step."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Callable

import faiss
import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from benchmarks import inputs, machine
from benchmarks.figures import Figure
from benchmarks.machine import seconds_of

_DIM = 64
_BATCH = 4096

Search = Callable[[np.ndarray, int], Any]


def _loaded(path: Path, stack: contextlib.ExitStack) -> Search:
    sess = stack.enter_context(contextlib.closing(tf.Session(graph=tf.Graph())))
    with sess.graph.as_default():
        signature = tf.saved_model.load(sess, ["serve"], str(path)).signature_def["serving_default"]
    outputs = [signature.outputs[key].name for key in ("scores", "ids")]
    return sess.make_callable(outputs, [signature.inputs[key].name for key in ("queries", "k")])


def _beside_faiss(
    index: Any, searches: dict[str, Search], queries: np.ndarray, k: int, rounds: int
) -> list[Figure]:
    case = f"{len(queries)} × {index.ntotal:,} rows, k = {k}"
    expected, _ = index.search(queries, k)
    for search in searches.values():
        np.testing.assert_allclose(search(queries, k)[0], expected, rtol=1e-4, atol=1e-4)
    contenders, repeats = [index.search, *searches.values()], 5 if len(queries) == 1 else 1
    theirs, *ours = np.transpose(
        [
            [
                np.median([seconds_of(each, queries, k) for _ in range(repeats)])
                for each in contenders
            ]
            for _ in range(rounds)
        ]
    )
    figures = [Figure(case, "Faiss: search", list(theirs * 1e3), " ms")]
    for name, seconds in zip(searches, ours):
        ratios = list(theirs / seconds)
        figures.append(Figure(case, f"{name}: speed over Faiss", ratios, "×", 0.5, rival="Faiss"))
    return figures


def _sampling(sess: tf.Session, table: Any, rows: int, steps: int) -> Figure:
    """Each draw follows a lookup, whose counts it must take in."""
    fed = tf.placeholder(tf.int64, [None])
    step = mxrec.AdagradOptimizer(0.1).minimize(tf.reduce_sum(mxrec.embedding_lookup(table, fed)))
    drawn, random, ratios = table.sample(_BATCH), np.random.default_rng(0), []
    for _ in range(steps):
        feeds = {fed: inputs.ids_of(random.integers(0, rows, _BATCH))}
        stepping = seconds_of(sess.run, step, feeds)
        ratios.append(seconds_of(sess.run, drawn) / stepping)
    case = f"{_BATCH:,} of {rows:,} rows"
    return Figure(case, "sample: time over a step on as many ids", ratios[2:], "×")


def top_k(scratch: Path, toy: bool) -> list[Figure]:
    """Exact top-k over rows of dimension 64, beside Faiss's IndexFlatIP on as many threads."""
    mxrec.init()
    faiss.omp_set_num_threads(machine.cores())
    rows, random = 1000 if toy else 2_000_000, np.random.default_rng(0)
    index, figures = faiss.IndexFlatIP(_DIM), []
    values = random.standard_normal((rows, _DIM), np.float32)
    index.add(values)
    with tf.Graph().as_default(), tf.Session() as sess, contextlib.ExitStack() as stack:
        weights = inputs.ids_of(np.arange(rows)), values
        table = mxrec.get_embedding_table("item", _DIM, rows, weights=weights)
        fed = {
            "queries": tf.placeholder(tf.float32, [None, _DIM]),
            "k": tf.placeholder(tf.int32, []),
        }
        outputs = dict(zip(("scores", "ids"), mxrec.top_k(table, *fed.values())))
        sess.run(mxrec.get_init_hashtable_op())
        searches = {"table": sess.make_callable(list(outputs.values()), list(fed.values()))}
        for name, updatable in {"export": False, "updatable export": True}.items():
            mxrec.export_saved_model(sess, scratch / name, fed, outputs, updatable=updatable)
            searches[name] = _loaded(scratch / name, stack)
        for count, k in [(1, 10)] if toy else [(1, 10), (256, 10), (1, 100), (256, 100)]:
            queries = random.standard_normal((count, _DIM), np.float32)
            figures += _beside_faiss(index, searches, queries, k, 1 if toy else 5)
        return [*figures, _sampling(sess, table, rows, 3 if toy else 52)]
