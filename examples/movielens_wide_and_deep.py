"""Trains a canned wide-and-deep Estimator on raw MovieLens ids, evaluates it and exports it.

It predicts whether a user gives a film four stars or more. It needs a TensorFlow that has
`tf.estimator`, such as 1.15 or 2.6.5. With a `TF_CONFIG`, the process is that task of a cluster.

python examples/movielens_wide_and_deep.py [--model-dir FOLDER] [--steps N]
"""

from __future__ import annotations

import argparse
import functools
from typing import Any

import movielens_data as data
import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.feature_column import categorical_column_with_ids, embedding_column

BATCH, DIMENSION = 256, 8
SIZES = {"user": 2_000, "film": 20_000, "genres": 100}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--model-dir", default="build/movielens_wide_and_deep")
parser.add_argument("--steps", type=int, default=1000, help="over all workers")
arguments = parser.parse_args()
mxrec.init()

# In the wide half, each of these columns is a table of one weight for each id.
wide = [categorical_column_with_ids(key, device_vocabulary_size=SIZES[key]) for key in SIZES]
small = tf.truncated_normal_initializer(stddev=0.05)
deep = [embedding_column(ids, DIMENSION, SIZES[ids.key], initializer=small) for ids in wide]

config = tf.estimator.RunConfig(arguments.model_dir, tf_random_seed=0, save_checkpoints_steps=500)
estimator = tf.estimator.DNNLinearCombinedClassifier(
    linear_feature_columns=wide,
    linear_optimizer=lambda: tf.train.FtrlOptimizer(0.3, initial_accumulator_value=1.0),
    dnn_feature_columns=deep,
    dnn_optimizer=lambda: tf.train.AdagradOptimizer(0.02),
    dnn_hidden_units=[32, 16],
    config=config,
)


@functools.lru_cache(maxsize=None)
def ratings() -> tuple[data.Ratings, data.Ratings]:
    """Those for training and those for the test. A parameter server never loads them."""
    return data.split(data.load())


def batches(chosen: data.Ratings) -> tf.data.Dataset:
    features = {"user": chosen.users, "film": chosen.films, "genres": chosen.genres}
    return tf.data.Dataset.from_tensor_slices((features, chosen.stars >= 4)).batch(BATCH)


def training_input() -> tf.data.Dataset:
    """Each worker trains on its own share of the ratings."""
    train, _ = ratings()
    shuffled = np.random.RandomState(0).permutation(len(train.stars))
    own = shuffled[config.global_id_in_cluster :: config.num_worker_replicas]
    return batches(train.take(own)).repeat()


class ReportingExporter(tf.estimator.FinalExporter):
    """Also prints the last evaluation. In a cluster, it runs on the evaluator."""

    def export(self, **arguments: Any) -> bytes | None:
        path, result = super().export(**arguments), arguments["eval_result"]
        if path:
            print(f"Test AUC after {result['global_step']} steps: {result['auc']:.4f}")
            print(f"The export is in {path.decode()}")
        return path


requests = tf.estimator.export.build_parsing_serving_input_receiver_fn(
    tf.feature_column.make_parse_example_spec(wide + deep)
)
tf.estimator.train_and_evaluate(
    estimator,
    tf.estimator.TrainSpec(training_input, max_steps=arguments.steps),
    tf.estimator.EvalSpec(
        lambda: batches(ratings()[1]),
        steps=None,
        exporters=[ReportingExporter("final", requests)],
        start_delay_secs=0,
        throttle_secs=2 if config.task_type == "evaluator" else 0,
    ),
)
