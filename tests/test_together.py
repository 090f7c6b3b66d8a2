"""Features hold when they meet: seeded combinations equal the model, or are refused at once.

Each rank keeps a model of its own shard, and gives it the ids that it owns from every rank's batch.
"""

import copy
import itertools
import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import toml

import mxrec
from tests import model
from tests.distributed.launch import launch
from tests.driver import Driver, eighths
from tests.environment import IS_NEWEST, newest_only

DIM, BATCH, IDS, FIRST = 4, 4, 150, 0.5
CHOICES = {
    "backend": ["native", "device"],
    "tiers": [(), ("host",), ("ssd",), ("host", "ssd")],
    "dtype": ["float32", "bfloat16"],
    "preallocate": [True, False],
    "look_ahead": [False, True],
    "accumulation": [1, 2],
    "admission": [None, 2],
    "replacement": [None, "lru", "lfu"],
    "deltas": [False, True],
    "rollback": [False, True],
    "export": [None, "plain", "updatable"],
}


def is_refused(case):
    return case["backend"] == "device" and case["dtype"] == "bfloat16"


def draw(seed):
    """Combinations in which each value of each feature meets each value of every other."""
    chance, cases, met = random.Random(seed), [], set()

    def new_pairs(case):
        pairs = set(itertools.combinations(case.items(), 2))
        return ({"a refusal"} if is_refused(case) else pairs) - met

    while True:
        drawn = [{k: chance.choice(v) for k, v in CHOICES.items()} for _ in range(300)]
        best = max(drawn, key=lambda case: len(new_pairs(case)))
        if not new_pairs(best):
            return cases
        met |= new_pairs(best)
        cases.append(best)


class Job:
    def __init__(self, sess, case, folder):
        self.sess, self.case, self.folder = sess, case, folder
        self.rank, self.ranks = mxrec.get_rank_id(), mxrec.get_rank_size()
        self.runs = 0
        # Rows of a shard. The top tier holds the steps in flight, and no more.
        rows = 3 * BATCH * self.ranks if case["replacement"] else IDS
        top = (2 if case["replacement"] else 4) * BATCH * self.ranks if case["tiers"] else rows
        lower = {
            f"{tier}_vocabulary_size": (rows - top) // len(case["tiers"]) * self.ranks
            for tier in case["tiers"]
        }
        arguments = {"min_used_times": case["admission"], "on_full": case["replacement"] or "error"}
        runs = case["accumulation"]
        rule = model.adagrad(0.25)
        self.model = model.Model(DIM, rows, lambda _: [FIRST] * DIM, rule, runs=runs, **arguments)
        arguments.update(lower, storage_dtype=case["dtype"], preallocate=case["preallocate"])
        if "ssd" in case["tiers"]:
            arguments["ssd_data_path"] = folder / "scratch"
        self.driver = Driver(sess, DIM, top * self.ranks, initializer=FIRST, **arguments)
        table = self.driver.table

        self.fed = {
            "ids": tf.placeholder(tf.int64, [None, BATCH]),
            "gradient": tf.placeholder(tf.float32, [None, BATCH, DIM]),
        }
        dataset = tf.data.Dataset.from_tensor_slices(self.fed)
        if case["look_ahead"]:
            dataset = mxrec.look_ahead(dataset, {"ids": table})
        self.input = tf.data.make_initializable_iterator(dataset)
        batch = self.input.get_next()
        self.rows = mxrec.embedding_lookup(table, batch["ids"])
        optimizer = mxrec.AdagradOptimizer(0.25, accumulation_steps=runs)
        self.update = optimizer.minimize(tf.reduce_sum(self.rows * batch["gradient"]))
        self.saver = mxrec.EmbeddingTableSaver([table], max_to_keep=3)
        sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])

    def assert_close(self, actual, expected):
        tolerance = 0.03 if self.case["dtype"] == "bfloat16" else 2e-5
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)

    def train(self):
        """Six runs. The model must be told each run's victims, so those are planned singly."""
        for count in [1] * 6 if self.case["replacement"] else [6]:
            shape = (count, self.ranks, BATCH)
            ids = np.int64(np.random.RandomState(self.runs).random_sample(shape) ** 2 * IDS) - 9
            gradient = eighths(self.runs, *shape, DIM)
            own = {self.fed["ids"]: ids[:, self.rank], self.fed["gradient"]: gradient[:, self.rank]}
            self.sess.run(self.input.initializer, own)
            for batch, slopes in zip(ids, gradient):
                rows, _ = self.sess.run([self.rows, self.update])
                mine = batch % self.ranks == self.rank
                gone = self.model.rows.keys() - self.driver.keys()
                self.model.lookup(batch[mine].tolist(), gone=gone)
                here = mine[self.rank]
                self.assert_close(rows[here], self.model.read(batch[self.rank][here].tolist()))
                self.model.update(self.model.rows_behind(batch[mine].tolist()), slopes[mine])
            with pytest.raises(tf.errors.OutOfRangeError):
                self.sess.run(self.rows)
            self.runs += count
        self.assert_holds(self.driver.contents())

    def assert_holds(self, contents):
        """Then the model takes these rows, so that rounding does not add up."""
        own = {key: row for key, row in contents.items() if key % self.ranks == self.rank}
        assert own.keys() == self.model.rows.keys()
        for key, row in own.items():
            self.assert_close(row, self.model.rows[key].weights)
            self.model.rows[key].weights = np.float64(row)

    def save(self, step):
        self.saver.save(self.sess, self.folder / "saved", step, incremental=self.case["deltas"])
        keys, rows = mxrec.read_table(self.folder / "saved", "item")
        self.assert_holds(dict(zip(keys.tolist(), rows)))
        return copy.deepcopy(self.model)

    def load(self, saved, step=None):
        self.model = saved
        return self.saver.load(self.sess, self.folder / "saved", step)

    def export(self):
        ids, folder = self.driver.ids, str(self.folder / "export")
        rows = mxrec.embedding_lookup(self.driver.table, ids, training=False)
        updatable = self.case["export"] == "updatable"
        mxrec.export_saved_model(
            self.sess, folder, {"ids": ids}, {"rows": rows}, updatable=updatable
        )
        asked = [key for key in range(-9, IDS) if key % self.ranks == self.rank]
        with tf.Session(graph=tf.Graph()) as server:
            names = tf.saved_model.load(server, ["serve"], folder).signature_def["serving_default"]
            served = server.run(names.outputs["rows"].name, {names.inputs["ids"].name: asked})
        np.testing.assert_array_equal(served, np.float32(self.model.read(asked)))


def run(case, folder):
    config = folder / f"{mxrec.get_rank_id()}.toml"
    folder.mkdir(exist_ok=True)
    config.write_text(toml.dumps({"mxrec": {"backend": case["backend"], "timeout_secs": 60}}))
    mxrec.init(config)
    try:
        with tf.Graph().as_default(), tf.Session(config=mxrec.session_config()) as sess:
            if is_refused(case):
                with pytest.raises(ValueError, match="native"):
                    Job(sess, case, folder)
                return
            job, saved = Job(sess, case, folder), {}
            for step in (10, 20, 30):
                job.train()
                saved[step] = job.save(step)
            newest = 30
            if case["rollback"]:
                job.load(saved[20], 20)
                job.train()
                newest = 25
                saved[newest] = job.save(newest)
            job.train()
            assert job.load(saved[newest]) == newest
            job.train()
            assert (
                bool(job.model.counters["evicted"]) == bool(case["replacement"])
                or case["admission"]
            )
            assert job.driver.stats(*model.COUNTERS) == job.model.counters
            if case["export"]:
                job.export()
    finally:
        mxrec.shutdown()


def run_all(cases, folder):
    for number, case in enumerate(cases):
        print(case, flush=True)  # A failure shows the job's output.
        run(case, folder / str(number))


@pytest.mark.parametrize(
    "case", draw(0)[: None if IS_NEWEST else 4], ids=lambda case: "-".join(map(str, case.values()))
)
def test_on_one_rank(case, tmp_path):
    run(case, tmp_path)


@newest_only
@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    launch(2, run_all, draw(1)[:8], tmp_path).results()
