"""A trainer replays MovieLens ratings in time order and saves deltas, and a server follows it.

python examples/movielens_live.py [folder]

Both servers load one export, of the first half of the ratings. Each later rating is predicted
before it is trained on: by the trainer, by the server that follows it, and by one that does not.
"""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path

import movielens_data as data
import numpy as np
import tensorflow.compat.v1 as tf
from tqdm import tqdm

import mxrec

DIMENSION, BATCH, RATINGS_PER_SAVE, WHOLE_EVERY = 16, 100, 500, 25


def train_and_serve(sess: tf.Session, folder: Path) -> None:
    ratings = data.load()
    half = len(ratings.stars) // 2
    inputs = {name: tf.placeholder(tf.int64, [None]) for name in ("users", "films")}
    stars = tf.placeholder(tf.float32, [None])

    # Each row is a bias and then factors. The mean and the factors' weights are dense.
    initializer = tf.random_normal_initializer(stddev=0.05)
    tables = [mxrec.get_embedding_table(name, DIMENSION, 10_000, initializer) for name in inputs]
    mean = tf.Variable(ratings.stars[:half].mean(), dtype=tf.float32, name="mean")
    weights = tf.Variable(tf.ones([DIMENSION - 1]), name="weights")

    def model(training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """The predicted stars, and the size of the rows that they came from."""
        user, film = (
            mxrec.embedding_lookup(table, ids, training=training)
            for table, ids in zip(tables, inputs.values())
        )
        taste = tf.reduce_sum(weights * user[:, 1:] * film[:, 1:], axis=1)
        return mean + user[:, 0] + film[:, 0] + taste, tf.nn.l2_loss(user) + tf.nn.l2_loss(film)

    (fitted, size), (predicted, _) = model(training=True), model(training=False)
    update = mxrec.AdagradOptimizer(0.1).minimize(tf.nn.l2_loss(fitted - stars) + 0.15 * size)
    saver = mxrec.Saver(full_every=WHOLE_EVERY, max_to_keep=2)

    def feeds(some: data.Ratings) -> dict[tf.Tensor, np.ndarray]:
        return {inputs["users"]: some.users, inputs["films"]: some.films, stars: some.stars}

    def train(some: data.Ratings, step: int) -> None:
        for start in range(0, len(some.stars), BATCH):
            sess.run(update, feeds(some.take(slice(start, start + BATCH))))
        saver.save(sess, folder / "run" / "model", step, write_meta_graph=False)

    sess.run([tf.global_variables_initializer(), mxrec.get_init_hashtable_op()])
    train(ratings.take(slice(half)), 0)
    mxrec.export_saved_model(sess, folder / "export", inputs, {"stars": predicted}, updatable=True)

    # A server needs only these two folders, so it may as well run in another process or host.
    stale = mxrec.serving.LiveModel(folder / "export", folder / "run", poll_secs=None)
    fresh = mxrec.serving.LiveModel(folder / "export", folder / "run", poll_secs=0.02)
    servers = {"stale server": stale, "follower": fresh}
    answers: dict[str, list[np.ndarray]] = {name: [] for name in [*servers, "trainer"]}
    with stale, fresh:
        starts = range(half, len(ratings.stars), RATINGS_PER_SAVE)
        for step, start in enumerate(tqdm(starts, "Replaying", unit="save"), 1):
            news = ratings.take(slice(start, start + RATINGS_PER_SAVE))
            for name, server in servers.items():
                answers[name].append(server.predict(users=news.users, films=news.films)["stars"])
            answers["trainer"].append(sess.run(predicted, feeds(news)))
            train(news, step)
            deadline = time.monotonic() + 60
            while fresh.step != step:  # Real ratings arrive slowly enough.
                if time.monotonic() > deadline:
                    raise SystemExit(f"The server has not reached step {step}.")
                time.sleep(0.005)

        print(f"RMSE on the later {len(ratings.stars) - half:,} ratings:")
        for (name, given), reached in zip(answers.items(), (stale.step, fresh.step, step)):
            error = data.rmse(np.concatenate(given), ratings.stars[half:])
            print(f"  {name:12} at step {reached:3}: {error:.4f}")
        for name, counts in fresh.stats().items():
            missed = counts["read_misses"] / counts["read_lookups"]
            print(f"The follower had no row for {missed:.1%} of its lookups of {name}.")


mxrec.init()
with tempfile.TemporaryDirectory() as scratch, tf.Graph().as_default(), tf.Session() as session:
    train_and_serve(session, Path(sys.argv[1] if len(sys.argv) > 1 else scratch))
