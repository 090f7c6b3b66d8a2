"""A click model in the shape of a Rec SDK job, on generated clicks. See docs/migration.md.

python examples/rec_sdk_style.py [--config FILE] train | resume | predict
mpiexec -n 2 python examples/rec_sdk_style.py train
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
import toml

import mxrec

DEFAULT_CONFIG = Path(__file__).resolve().parent.parent / "configs" / "ascend.toml"


class Tower:
    """The model on one input. Towers share their tables and dense variables by name."""

    def __init__(self, settings: dict, seed: int, steps: int, training: bool) -> None:
        self.iterator = tf.data.make_initializable_iterator(clicks(settings, seed, steps))
        batch = self.iterator.get_next()
        rows = []
        for name in ("user", "item"):
            table = mxrec.get_embedding_table(
                name,
                dimension=settings["dimension"],
                device_vocabulary_size=2 * settings[f"{name}s"],
                initializer=tf.truncated_normal_initializer(stddev=0.1),
                min_used_times=2,
            )
            rows.append(mxrec.embedding_lookup(table, batch[name], training=training))
        features = tf.concat([*rows, rows[0] * rows[1]], axis=1)
        with tf.variable_scope("dense", reuse=tf.AUTO_REUSE, use_resource=True):
            first = tf.glorot_uniform_initializer(seed=0)
            weights = tf.get_variable("weights", [features.shape[1], 1], initializer=first)
        logits = tf.squeeze(tf.matmul(features, weights), 1)
        self.probabilities = tf.sigmoid(logits)
        self.loss = tf.reduce_mean(
            tf.nn.sigmoid_cross_entropy_with_logits(labels=batch["click"], logits=logits)
        )
        self.mean_loss = mxrec.distributed.allreduce(self.loss, "mean")


def clicks(settings: dict, seed: int, steps: int) -> tf.data.Dataset:
    """This rank's batches. They all have one size, so that shapes on the NPU are static."""
    world = np.random.RandomState(0)
    random = np.random.RandomState([seed, mxrec.get_rank_id()])
    size = steps * settings["batch_size"]
    columns, appeal = {}, np.zeros(size)
    for name in ("user", "item"):
        count = settings[f"{name}s"]
        ids, biases = world.randint(-(2**63), 2**63 - 1, count), 2 * world.randn(count)
        chosen = random.randint(count, size=size)
        columns[name] = ids[chosen]
        appeal += biases[chosen]
    columns["click"] = (random.logistic(size=size) < appeal).astype(np.float32)
    dataset = tf.data.Dataset.from_tensor_slices(columns)
    return dataset.batch(settings["batch_size"], drop_remainder=True)


def make_train_op(loss: tf.Tensor, rate: float) -> tf.Operation:
    dense, embeddings = tf.trainable_variables(), mxrec.get_sparse_embedding()
    gradients = tf.gradients(loss / mxrec.get_rank_size(), dense + embeddings)
    summed = [mxrec.distributed.allreduce(gradient, "sum") for gradient in gradients[: len(dense)]]
    with tf.control_dependencies(gradients):  # The tables' gradients read the dense variables.
        dense_op = tf.train.AdamOptimizer(rate).apply_gradients(zip(summed, dense))
    sparse_op = mxrec.AdamWOptimizer(rate).apply_gradients(zip(gradients[len(dense) :], embeddings))
    return tf.group(dense_op, sparse_op)


def report(text: str) -> None:
    if mxrec.get_rank_id() == 0:
        print(text)


def evaluate(sess: tf.Session, tower: Tower, steps: int, step: int) -> None:
    sess.run(tower.iterator.initializer)
    loss = np.mean([sess.run(tower.mean_loss) for _ in range(steps)])
    report(f"step {step}: evaluation loss {loss:.4f}")


def main(mode: str, config: str) -> None:
    tf.disable_eager_execution()
    mxrec.init(config)
    settings = toml.load(config)["model"]
    folder, eval_steps = settings["checkpoint"], settings["eval_steps"]
    latest = mxrec.latest_step(folder)
    if mode == "train" and latest is not None:
        raise SystemExit(f'"{folder}" holds step {latest} already; "resume" it, or delete it')
    if mode != "train" and latest is None:
        raise SystemExit(f'"{folder}" holds no checkpoint; run the mode "train" first')
    step = latest or 0

    evaluation = Tower(settings, 0, eval_steps, training=False)
    if mode != "predict":
        training = Tower(settings, 1 + step, settings["train_steps"], training=True)
        train_op = make_train_op(training.loss, settings["learning_rate"])
    dense_saver = tf.train.Saver()
    sparse_saver = mxrec.EmbeddingTableSaver(mxrec.get_existing_tables())

    with tf.Session(config=mxrec.session_config()) as sess:
        # Apart from the iterators' initializers, beside which these would run on the host.
        sess.run(mxrec.get_init_hashtable_op())
        sess.run(tf.global_variables_initializer())
        if mode == "train":
            sess.run(mxrec.distributed.broadcast_variables())
        else:
            sparse_saver.load(sess, folder, step)
            dense_saver.restore(sess, os.path.join(folder, f"dense-{step}"))
        evaluate(sess, evaluation, eval_steps, step)
        if mode == "predict":
            sess.run(evaluation.iterator.initializer)
            report(f"first predictions: {sess.run(evaluation.probabilities)[:4].round(3)}")
            return

        sess.run(training.iterator.initializer)
        for _ in range(settings["train_steps"]):  # One run is one step.
            sess.run(train_op)
        step += settings["train_steps"]
        evaluate(sess, evaluation, eval_steps, step)
        # The dense half goes first, so that a step which `latest_step` gives has both.
        if mxrec.get_rank_id() == 0:
            os.makedirs(folder, exist_ok=True)
            dense_saver.save(sess, os.path.join(folder, "dense"), step, write_meta_graph=False)
        sparse_saver.save(sess, folder, step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("mode", choices=["train", "resume", "predict"])
    parser.add_argument("--config", default=str(DEFAULT_CONFIG))
    main(**vars(parser.parse_args()))
