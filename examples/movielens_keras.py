"""Factorizes MovieLens ratings with Keras layers on raw ids, and exports the model for serving.

python examples/movielens_keras.py [config.toml]
mpiexec -n 2 python examples/movielens_keras.py [config.toml]
"""

from __future__ import annotations

import sys
from pathlib import Path

import keras
import movielens_data as data
import numpy as np
import tensorflow as tf
import toml

import mxrec
from mxrec.keras import export_saved_model, get_tables
from mxrec.keras.layers import Embedding, SquashedEmbedding

DEFAULT_CONFIG = Path(__file__).resolve().parent.parent / "configs" / "movielens.toml"
EXPORTS = Path("build/movielens_keras")

config = sys.argv[1] if len(sys.argv) > 1 else DEFAULT_CONFIG
mxrec.init(config)
settings = toml.load(config)["model"]
rank, ranks = mxrec.get_rank_id(), mxrec.get_rank_size()
report = print if rank == 0 else lambda *_: None
train, test = data.split(data.load())

# The config file gives each table its size, admission and eviction, by the layer's name.
shared = {
    "embedding_size": settings["dimension"],
    "initializer": keras.initializers.RandomNormal(stddev=settings["first_deviation"]),
    "activity_regularizer": keras.regularizers.L2(settings["l2"]),
}
inputs = {
    "users": keras.Input((), dtype="int64", name="users"),
    "films": keras.Input((), dtype="int64", name="films"),
    "genres": keras.Input((None,), dtype="int64", name="genres"),
}
pooling = {"combiner": "mean", "padding_id": data.NO_GENRE}
user = Embedding(name="user", **shared)(inputs["users"])
film = Embedding(name="film", **shared)(inputs["films"])
item = film + SquashedEmbedding(name="genre", **pooling, **shared)(inputs["genres"])
# A row is a bias, then factors.
taste = keras.ops.sum(user[:, 1:] * item[:, 1:], axis=1)
model = keras.Model(inputs, {"stars": user[:, 0] + item[:, 0] + taste + train.stars.mean()})

# The rows follow Keras's Adam, and any ranks stay in step.
model.compile(keras.optimizers.Adam(settings["learning_rate"]), {"stars": "mse"})


def features(ratings: data.Ratings) -> dict[str, np.ndarray]:
    return {name: getattr(ratings, name) for name in inputs}


# Oldest first, as a log would bring them. Every rank must have the same number of batches.
own = train.take(slice(rank, len(train.stars) // ranks * ranks, ranks))
batches = tf.data.Dataset.from_tensor_slices((features(own), {"stars": own.stars}))
batches = batches.batch(settings["batch_size"] // ranks).cache()
model.fit(batches, epochs=settings["epochs"], shuffle=False, verbose=2 if rank == 0 else 0)

report(f"Test RMSE on each user's latest 20% ({len(test.stars):,} ratings):")
predicted = model.predict_on_batch(features(test))["stars"]
scores = {**data.baselines(train, test), "this model": data.rmse(predicted, test.stars)}
for name, rmse in scores.items():
    report(f"  {name:21}{rmse:.4f}")
sizes = {table.name: mxrec.distributed.allreduce(table.size()) for table in get_tables(model)}
report("Rows:", ", ".join(f"{size:,} {name}" for name, size in sizes.items()))

# A model server watches for numbered folders. The export holds only TensorFlow's own ops.
export_dir = EXPORTS / str(1 + max((int(path.name) for path in EXPORTS.glob("[0-9]*")), default=0))
export_saved_model(model, export_dir)
served = tf.saved_model.load(export_dir)
stars = served.signatures["serving_default"](**features(test))["stars"]
report(f"Test RMSE of the export in {export_dir}: {data.rmse(stars.numpy(), test.stars):.4f}")
