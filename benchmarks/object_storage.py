"""Saves and loads at a URL, beside a plain upload and download of the same files.

The server is a MinIO on this machine, so the network is as fast as it can be, and the local work of
a save or load weighs the most.
"""

from __future__ import annotations

import shutil
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from benchmarks import inputs
from benchmarks.figures import Figure
from benchmarks.machine import seconds_of
from tests.checkpoint import minio

_BATCH = 500_000


def object_storage(scratch: Path, toy: bool) -> list[Figure]:
    """A save and a load on a local MinIO, over s3fs's upload and download of the same files."""
    rows, rounds = (1000, 1) if toy else (2_000_000, 5)
    mxrec.init()
    (scratch / "minio").mkdir()
    running = minio.serving(scratch / "minio")
    with running as server, server.reached() as s3, tf.Graph().as_default(), tf.Session() as sess:
        ids, table = tf.placeholder(tf.int64, [None]), mxrec.get_embedding_table("t", 16, rows)
        step = mxrec.AdamOptimizer().minimize(tf.reduce_sum(mxrec.embedding_lookup(table, ids)))
        sess.run(mxrec.get_init_hashtable_op())
        for start in range(0, rows, _BATCH):
            sess.run(step, {ids: inputs.ids_of(np.arange(start, min(start + _BATCH, rows)))})
        saver, local, copy = mxrec.EmbeddingTableSaver([table]), scratch / "a", scratch / "b"
        saver.save(sess, local, 1)
        s3.mkdir("bench")
        mxrec.latest_step("s3://bench/saved")  # Both clients are now connected.
        saves, loads = [], []
        for _ in range(rounds):
            upload = seconds_of(s3.put, str(local), "bench/plain", recursive=True)
            saves.append(upload / seconds_of(saver.save, sess, "s3://bench/saved", 1))
            download = seconds_of(s3.get, "bench/plain", str(copy), recursive=True)
            loads.append(download / seconds_of(saver.load, sess, "s3://bench/saved"))
            s3.rm(s3.find("bench"))
            shutil.rmtree(copy)
    case = f"{rows:,} rows of dim 16, with Adam"
    return [
        Figure(case, "speed of a save, over an upload", saves, "×", at_least=0.5),
        Figure(case, "speed of a load, over a download", loads, "×", at_least=0.5),
    ]
