"""Trains a sequential recommender with sampled negatives, and serves its top ten as it learns.

python examples/movielens_next_film.py [epochs]

One table holds the films, both as a user's history and as the candidates. One film is kept from the
trainer until the server is running, and is then recommended without a new export or index.
"""

from __future__ import annotations

import sys
import tempfile
import time

import keras
import movielens_data as data
import numpy as np
import tensorflow as tf

import mxrec
from mxrec.keras.layers import Embedding, TopK

DIMENSION, HISTORY, NEGATIVES, TOP, BATCH = 32, 30, 256, 10, 256
EPOCHS = int(sys.argv[1]) if len(sys.argv) > 1 else 5
PADDING = 0
NEW_FILM, NEW_TITLE = 7153, "The Return of the King"


class Trainer(keras.Model):
    """Predicts the next film by a softmax, whose sum over all films is estimated from a sample."""

    def __init__(self, films: Embedding, tower: keras.Model) -> None:
        super().__init__()
        self.films, self.tower = films, tower

    def call(self, batch: dict[str, tf.Tensor]) -> tf.Tensor:
        positives = self.films(batch["film"])  # Only this lookup counts, and so sets the draws.
        queries = self.tower(batch["history"])
        ids, probabilities = self.films.params.sample(NEGATIVES)
        negatives = self.films(ids, count=False)

        # A film that is drawn more often must weigh less each time, and is no negative of itself.
        others = tf.matmul(queries, negatives, transpose_b=True)
        others -= tf.math.log(NEGATIVES * probabilities)
        others = tf.where(ids == batch["film"][:, None], -1e9, others)
        own = tf.reduce_sum(queries * positives, axis=1, keepdims=True)
        losses = -tf.nn.log_softmax(tf.concat([own, others], axis=1))[:, 0]
        self.add_loss(tf.reduce_mean(losses))
        return losses


def build() -> tuple[keras.Model, keras.Model]:
    """The model to train and the model to serve, which share all their weights."""
    films = Embedding(DIMENSION, 20_000, name="film", padding_id=PADDING)
    history = keras.Input((HISTORY,), dtype="int64", name="history")
    seen = keras.layers.Dropout(0.2)(films(history, count=False))
    # Three spans of the latest films, so that the model can tell how recent each one is.
    spans = [keras.ops.sum(seen[:, -last:], axis=1) / last**0.5 for last in (1, 5, HISTORY)]
    query = keras.layers.Dense(DIMENSION)(keras.layers.Concatenate()(spans))

    trainer = Trainer(films, keras.Model(history, query))
    trainer.compile(keras.optimizers.Adam(0.004))
    scores, ids = TopK(films, TOP)(query, exclude=history)
    return trainer, keras.Model(history, {"scores": scores, "films": ids})


def examples(ratings: data.Ratings) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Each rating with the films that its user rated just before. Each user's latest 20% test."""
    histories = np.empty((len(ratings.films), HISTORY), np.int64)
    for user in np.unique(ratings.users):
        own = np.flatnonzero(ratings.users == user)
        padded = np.concatenate([np.full(HISTORY, PADDING), ratings.films[own]])
        histories[own] = padded[np.arange(len(own))[:, None] + np.arange(HISTORY)]
    numbered = ratings._replace(times=np.arange(len(histories)))
    train, test = (
        {"history": histories[part.times], "film": part.films} for part in data.split(numbered)
    )
    return train, test


def take(batch: dict[str, np.ndarray], which: np.ndarray) -> dict[str, np.ndarray]:
    return {name: column[which] for name, column in batch.items()}


def most_popular(train: dict[str, np.ndarray], histories: np.ndarray) -> np.ndarray:
    """For each history, the most rated films that are not in it."""
    films, counts = np.unique(train["film"], return_counts=True)
    films = films[np.argsort(-counts, kind="stable")[: TOP + HISTORY]]
    is_seen = (histories[:, :, None] == films).any(axis=1)
    return films[np.argsort(is_seen, axis=1, kind="stable")[:, :TOP]]


def hit_rate(top: np.ndarray, films: np.ndarray) -> float:
    return float((top == films[:, None]).any(axis=1).mean())


def main(folder: str) -> None:
    keras.utils.set_random_seed(0)
    ratings = data.load()
    train, test = examples(ratings.take(ratings.films != NEW_FILM))
    trainer, recommender = build()
    checkpoint = mxrec.keras.callbacks.Checkpoint(f"{folder}/run", full_every=100)
    trainer.fit(train, batch_size=BATCH, epochs=EPOCHS, callbacks=[checkpoint], verbose=2)
    mxrec.keras.export_saved_model(recommender, f"{folder}/export", updatable=True)

    # A server needs only these two folders, so it may as well run in another process or host.
    with mxrec.serving.LiveModel(f"{folder}/export", f"{folder}/run") as server:

        def served(batch: dict[str, np.ndarray]) -> np.ndarray:
            parts = np.array_split(batch["history"], len(batch["history"]) // 1000 + 1)
            return np.concatenate([server.predict(history=part)["films"] for part in parts])

        print(f"Share of {len(test['film']):,} held-out ratings whose film is in the top {TOP}:")
        tops = {"most popular": most_popular(train, test["history"]), "this server": served(test)}
        for name, top in tops.items():
            print(f"  {name:14}{hit_rate(top, test['film']):.4f}")

        # The film is released, and its first ratings arrive among others.
        later, held_out = examples(ratings)
        viewers = take(held_out, held_out["film"] == NEW_FILM)
        before = hit_rate(served(viewers), viewers["film"])
        is_news = (later["film"] == NEW_FILM) | (np.random.rand(len(later["film"])) < 0.03)
        trainer.fit(take(later, is_news), batch_size=BATCH, epochs=3, verbose=0)
        checkpoint.save(trainer)
        saved = time.monotonic()
        while NEW_FILM not in served(viewers):
            if time.monotonic() > saved + 60:
                raise SystemExit(f"The server has not recommended {NEW_TITLE}.")
            time.sleep(0.02)
        seconds = time.monotonic() - saved
        server.refresh()  # A step's rows may be served just before its dense weights.
        after = hit_rate(served(viewers), viewers["film"])
        print(
            f"{NEW_TITLE} is new to the trainer, and is recommended "
            f"{seconds:.2f} s after the save.\n"
            f"It is in the top {TOP} for {after:.0%} of {len(viewers['film'])} held-out viewers, "
            f"where it was for {before:.0%}."
        )


with tempfile.TemporaryDirectory() as scratch:
    main(scratch)
