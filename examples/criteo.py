"""Trains a DLRM-style click model in one pass over files in Criteo's format.

Every tenth example is held out for the AUC. It also runs under mpiexec, and resumes at any number
of ranks.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Iterator

import criteo_data
import criteo_model
import numpy as np
import tensorflow.compat.v1 as tf
import toml
from tqdm import tqdm

import mxrec

CONFIG = Path(__file__).resolve().parent.parent / "configs" / "criteo.toml"
SYNTHETIC_EXAMPLES = 100_000
AUC_BINS = 1 << 16


def report(message: str) -> None:
    if mxrec.get_rank_id() == 0:
        print(message, flush=True)


def auc(histogram: np.ndarray) -> float:
    """From the counts of non-clicks and of clicks, `[2, bins]`, at each predicted probability."""
    others, clicks = histogram.astype(np.float64)
    return float(clicks @ (np.cumsum(others) - others / 2) / (clicks.sum() * others.sum()))


def make_tables(config: dict[str, Any]) -> dict[str, mxrec.StaticEmbTable]:
    """Each field's table: its own, unless the config file has one named "clicks" for them all."""
    initializer = tf.random_uniform_initializer(-0.05, 0.05)
    if "clicks" in config.get("mxrec", {}).get("tables", {}):
        shared = mxrec.get_embedding_table("clicks", initializer=initializer)
        return dict.fromkeys(criteo_data.FIELD_NAMES, shared)
    return {
        name: mxrec.get_embedding_table(name, initializer=initializer, **config["model"]["table"])
        for name in criteo_data.FIELD_NAMES
    }


class Job:
    def __init__(self, files: list[Path], config: dict[str, Any], steps: int | None) -> None:
        settings, tables = config["model"], make_tables(config)
        self.save_every = settings["save_every"]
        size, place = settings["batch_size"], (mxrec.get_rank_id(), mxrec.get_rank_size())
        self.train_reader = criteo_data.Reader(files, size, False, *place)
        self.test_reader = criteo_data.Reader(files, size, True, *place)
        train, test = self.train_reader.dataset(), self.test_reader.dataset()
        if len(mxrec.get_existing_tables()) == 1:
            train, test = (each.map(criteo_data.with_distinct_fields) for each in (train, test))
        # A planned batch counts as looked up, so none is planned that will not run.
        train = mxrec.look_ahead(train.take(-1 if steps is None else steps), tables)
        self.train_input = tf.data.make_initializable_iterator(train)
        self.test_input = tf.data.make_initializable_iterator(test)

        def predict(batch: dict[str, Any], training: bool) -> tf.Tensor:
            ids = {name: batch[name] for name in tables}
            rows = mxrec.embedding_lookup_many(tables, ids, training=training)
            return criteo_model.logits(batch["counts"], tf.stack(list(rows.values()), 1))

        batch = self.train_input.get_next()
        logits = predict(batch, training=True)
        losses = tf.nn.sigmoid_cross_entropy_with_logits(labels=batch["labels"], logits=logits)
        loss = tf.reduce_sum(losses) / size
        weights, rows = tf.get_collection(criteo_model.WEIGHTS), mxrec.get_sparse_embedding()
        gradients = list(zip(tf.gradients(loss, weights + rows), weights + rows))
        # Tables sum their gradients over ranks by themselves; the dense ones need an all-reduce.
        summed = mxrec.distributed.allreduce_gradients(gradients[: len(weights)])
        self.step = tf.train.get_or_create_global_step()
        self.seen = tf.Variable(0, dtype=tf.int64, name="examples_seen", trainable=False)
        updates = [
            mxrec.AdamOptimizer(settings["row_learning_rate"]).apply_gradients(
                gradients[len(weights) :]
            ),
            tf.train.AdamOptimizer(settings["dense_learning_rate"]).apply_gradients(summed),
        ]
        with tf.control_dependencies(updates):
            self.train_step = self.step.assign_add(1), self.seen.assign_add(batch["whole"])

        batch = self.test_input.get_next()
        self.test_step = batch["labels"], tf.sigmoid(predict(batch, training=False))
        self.histogram = tf.placeholder(tf.int64, [2, AUC_BINS])
        self.whole_histogram = mxrec.distributed.allreduce(self.histogram, "sum")

        self.dense_saver = tf.train.Saver(max_to_keep=3)
        self.table_saver = mxrec.EmbeddingTableSaver(mxrec.get_existing_tables(), max_to_keep=2)

    def save(self, sess: tf.Session, folder: Path) -> None:
        """Dense weights first, so that they are there for every step that the tables complete."""
        step = sess.run(self.step)
        if mxrec.get_rank_id() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            self.dense_saver.save(sess, str(folder / "dense"), step, write_meta_graph=False)
        self.table_saver.save(sess, folder, step)

    def resume(self, sess: tf.Session, folder: Path) -> None:
        step = self.table_saver.load(sess, folder)
        self.dense_saver.restore(sess, str(folder / f"dense-{step}"))
        report(f"Resumed from step {step:,}, after {sess.run(self.seen):,} examples.")

    def train(self, sess: tf.Session, folder: Path | None) -> None:
        first = seen = self.train_reader.skip = sess.run(self.seen)
        sess.run(self.train_input.initializer)
        start = time.perf_counter()
        results = _until_end(sess, self.train_step, self.train_reader)
        hidden = True if mxrec.get_rank_id() else None  # None shows it on a terminal only
        with tqdm(initial=first, unit=" examples", unit_scale=True, disable=hidden) as progress:
            for step, seen in results:
                progress.update(seen - progress.n)
                if folder and step % self.save_every == 0:
                    self.save(sess, folder)
        speed = (seen - first) / (time.perf_counter() - start)
        report(f"Trained on {seen - first:,} examples, at {speed:,.0f} a second.")
        if folder:
            self.save(sess, folder)

    def evaluate(self, sess: tf.Session) -> None:
        sess.run(self.test_input.initializer)
        histogram = np.zeros((2, AUC_BINS), np.int64)
        for labels, chances in _until_end(sess, self.test_step, self.test_reader):
            np.add.at(histogram, (labels.astype(int), (chances * (AUC_BINS - 1)).astype(int)), 1)
        histogram = sess.run(self.whole_histogram, {self.histogram: histogram})
        if histogram.any(axis=1).all():
            report(f"AUC {auc(histogram):.4f} on {histogram.sum():,} held-out examples.")
        else:
            report(f"No AUC: the {histogram.sum():,} held-out examples do not have both labels.")


def _until_end(sess: tf.Session, fetches: Any, reader: criteo_data.Reader) -> Iterator[Any]:
    try:
        while True:
            yield sess.run(fetches)
    except tf.errors.OutOfRangeError:
        if reader.error:
            sys.exit(reader.error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: a synthetic file")
    parser.add_argument("--config", type=Path, default=CONFIG)
    parser.add_argument("--checkpoint", type=Path, help="a folder to save in and resume from")
    parser.add_argument("--steps", type=int, help="stop training after this many more steps")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 0:
        parser.error(f"--steps must be 0 or more, got {options.steps}")
    try:
        for path in options.files:  # now, rather than after hours on the files before it
            next(criteo_data.read_lines(path), None)
        mxrec.init(options.config)
    except ValueError as error:
        sys.exit(str(error))

    with tempfile.TemporaryDirectory() as scratch, tf.Graph().as_default():
        if not options.files:
            report(f"No file was given, so this uses {SYNTHETIC_EXAMPLES:,} synthetic examples.")
            options.files = [Path(scratch, "synthetic.tsv")]
            criteo_data.write_synthetic(options.files[0], SYNTHETIC_EXAMPLES)
        job = Job(options.files, toml.load(options.config), options.steps)
        with tf.Session(config=mxrec.session_config()) as sess:
            sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])
            if options.checkpoint and mxrec.latest_step(options.checkpoint) is not None:
                job.resume(sess, options.checkpoint)
            job.train(sess, options.checkpoint)
            job.evaluate(sess)


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.ERROR)
    main()
