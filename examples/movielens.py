"""Factorizes MovieLens ratings on raw user, film and genre ids; then resumes, then evicts.

python examples/movielens.py [config.toml] [--hashed]
mpiexec -n 2 python examples/movielens.py [config.toml]
srun --mpi=pmi2 -n 2 python examples/movielens.py [config.toml]
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import movielens_data as data
import numpy as np
import tensorflow.compat.v1 as tf
import toml
from tqdm import trange

import mxrec

DEFAULT_CONFIG = Path(__file__).resolve().parent.parent / "configs" / "movielens.toml"

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("config", nargs="?", default=DEFAULT_CONFIG)
parser.add_argument(
    "--hashed",
    action="store_true",
    help="for comparison, hash users and films into stock embeddings with as many rows",
)
arguments = parser.parse_args()
mxrec.init(arguments.config)
settings = toml.load(arguments.config)["model"]
rank, ranks = mxrec.get_rank_id(), mxrec.get_rank_size()
report = print if rank == 0 else lambda *_: None
train, test = data.split(data.load())

tf.disable_eager_execution()
users, films = tf.placeholder(tf.int64, [None]), tf.placeholder(tf.int64, [None])
genres, stars = tf.placeholder(tf.int64, [None, None]), tf.placeholder(tf.float32, [None])
now = tf.placeholder(tf.int64, [])

# The config file gives each table its size, admission and eviction.
initializer = tf.random_normal_initializer(stddev=settings["first_deviation"])
tables = user_table, film_table, genre_table = [
    mxrec.get_embedding_table(name, settings["dimension"], initializer=initializer)
    for name in ("user", "film", "genre")
]


def hashed_lookup(table: mxrec.StaticEmbTable, ids: tf.Tensor, **_: object) -> tf.Tensor:
    """What a model without mxrec does: it hashes the ids into the rows of a variable."""
    rows = table.dev_vocab_size
    seeded = tf.random_normal_initializer(stddev=settings["first_deviation"], seed=rows)
    with tf.variable_scope("hashed", reuse=tf.AUTO_REUSE):
        matrix = tf.get_variable(table.name, [rows, table.dim], initializer=seeded)
    return tf.gather(matrix, tf.strings.to_hash_bucket_fast(tf.as_string(ids), rows))


lookup = hashed_lookup if arguments.hashed else mxrec.embedding_lookup


def squared_error(**how: object) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The batch's summed squared error, and the rows it used: each is a bias, then factors."""
    bags = tf.RaggedTensor.from_tensor(genres, padding=data.NO_GENRE)
    user = lookup(user_table, users, **how)
    film = lookup(film_table, films, **how)
    genre = mxrec.embedding_lookup_sparse(genre_table, bags, combiner="mean", **how)
    item = film + genre
    taste = tf.reduce_sum(user[:, 1:] * item[:, 1:], axis=1)
    predicted = train.stars.mean() + user[:, 0] + item[:, 0] + taste
    return tf.reduce_sum(tf.square(predicted - stars)), [user, film, genre]


error, rows = squared_error(now=now)
loss = error / 2 + settings["l2"] * tf.add_n([tf.nn.l2_loss(row) for row in rows])
step = mxrec.AdamWOptimizer(settings["learning_rate"], weight_decay=0.0).minimize(loss)
test_error = mxrec.distributed.allreduce(squared_error(training=False)[0], "sum")
saver = mxrec.EmbeddingTableSaver(tables)


def feed(batch: data.Ratings) -> dict[tf.Tensor, np.ndarray]:
    """This rank's part of a batch. Eviction goes by the ratings' own time, not the clock's."""
    own = batch.take(slice(rank, None, ranks))
    columns = {users: own.users, films: own.films, genres: own.genres, stars: own.stars}
    return {**columns, now: batch.times.max()}


def test_rmse(sess: tf.Session) -> float:
    return np.sqrt(sess.run(test_error, feed(test)) / len(test.stars))


def report_tables(sess: tf.Session, *names: str) -> None:
    """Prints those statistics, summed over the ranks, with a column for each table."""
    columns = [[stats[name] for name in names] for stats in (table.stats() for table in tables)]
    totals = sess.run(mxrec.distributed.allreduce(tf.stack(columns), "sum"))
    report(f"  {'':12}" + "".join(f"{table.name:>12}" for table in tables))
    for name, row in zip(names, totals.T):
        report(f"  {name:12}" + "".join(f"{number:12,}" for number in row))


with tf.Session(config=mxrec.session_config()) as sess:
    sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])
    size = settings["batch_size"]
    batches = [feed(train.take(slice(i, i + size))) for i in range(0, len(train.stars), size)]
    for _ in trange(settings["epochs"], desc="Training", unit="epoch", disable=rank > 0):
        for batch in batches:  # oldest first, as a log would bring them
            sess.run(step, batch)

    report(f"Test RMSE on each user's latest 20% ({len(test.stars):,} ratings):")
    for name, rmse in {**data.baselines(train, test), "this model": test_rmse(sess)}.items():
        report(f"  {name:21}{rmse:.4f}")
    if arguments.hashed:
        sys.exit()
    report("Tables:")
    of_training = "lookups", "hits", "admitted", "rejected", "overflowed"
    report_tables(sess, "size", "capacity", "bytes", *of_training, "read_lookups", "read_misses")
    saver.save(sess, settings["checkpoint"], settings["epochs"], evict=False)

with tf.Session(config=mxrec.session_config()) as sess:
    sess.run(mxrec.get_init_hashtable_op())
    saver.load(sess, settings["checkpoint"], settings["epochs"])
    report(f"Test RMSE in a new session, resumed from the checkpoint: {test_rmse(sess):.4f}")

    sess.run([table.evict() for table in tables])
    report("After evicting users and films with no rating in the last five years:")
    report_tables(sess, "size", "evicted")
