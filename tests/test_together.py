"""Features hold when they meet: seeded combinations equal the model, or are refused by step one.

A process keeps a model of each shard that it can list: its own, or those of both parameter servers.
It gives each the ids that it owns from every rank's batch.

Set MXREC_TOGETHER_SEED for other cases, and MXREC_TOGETHER_RANK_CASES for more on two ranks.
"""

import contextlib
import copy
import itertools
import os
import random
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import toml

import mxrec
from mxrec import cli, feature_column
from mxrec.format.offline import erasing
from tests import model
from tests.distributed.launch import launch
from tests.driver import Driver, assert_close, eighths
from tests.environment import IS_NEWEST, newest_only
from tests.servers import cluster
from tests.serving.stock import by_session

SEED = int(os.environ.get("MXREC_TOGETHER_SEED", "0"))
RANK_CASES = int(os.environ.get("MXREC_TOGETHER_RANK_CASES", "4"))
DIM, BATCH, IDS, FIRST, RATE, BEST = 4, 4, 150, 0.5, 0.25, 3
KEYS = [key for key in range(-9, IDS) if key != -1]  # To a column, -1 is a missing value.
QUERIES = eighths(0, 2, DIM)

# All are Adagrad. mxrec has no kernel for the last.
OPTIMIZERS = {
    "ours": lambda: mxrec.AdagradOptimizer(RATE),
    "accumulating": lambda: mxrec.AdagradOptimizer(RATE, accumulation_steps=2),
    "stock": lambda: tf.train.AdagradOptimizer(RATE),
    "general": lambda: tf.train.ProximalAdagradOptimizer(RATE),
}
CHOICES = {
    "home": ["native", "device", "servers"],
    "tiers": [(), ("host",), ("ssd",), ("host", "ssd")],
    "dtype": ["float32", "bfloat16"],
    "preallocate": [True, False],
    "reading": ["lookup", "look_ahead", "column"],
    "uncounted": [False, True],
    "optimizer": list(OPTIMIZERS),
    "admission": [None, 2],
    "replacement": [None, "lru", "lfu"],
    "saver": ["tables", "deltas", "ours", "stock"],
    "rollback": [False, True],
    "then": [None, "erase", "convert", "shrink"],
    "export": [None, "plain", "updatable"],
}


def refusal(case):
    """What the error says, if the case is to be refused."""
    if case["dtype"] == "bfloat16" and case["home"] == "device":
        return "native"
    return "no kernel" if (case["dtype"], case["optimizer"]) == ("bfloat16", "general") else None


def draw(seed, **narrower):
    """Combinations in which each value of each feature meets each value of every other."""
    chance, cases, met = random.Random(seed), [], set()
    choices = {**CHOICES, **narrower}

    def new_pairs(case):
        return (
            {refusal(case)} if refusal(case) else set(itertools.combinations(case.items(), 2))
        ) - met

    while True:
        drawn = [{k: chance.choice(v) for k, v in choices.items()} for _ in range(60)]
        best = max(drawn, key=lambda case: len(new_pairs(case)))
        for key in [*choices] * 2:
            varied = [best, *({**best, key: value} for value in choices[key])]
            best = max(varied, key=lambda case: len(new_pairs(case)))
        if not new_pairs(best):
            return cases
        met |= new_pairs(best)
        cases.append(best)


def from_all_ranks(value):
    if mxrec.get_rank_size() == 1:
        return [value]
    from mpi4py import MPI

    return MPI.COMM_WORLD.allgather(value)


def command(*arguments):
    from_all_ranks("ready")
    with mock.patch.object(erasing, "GRACE_SECS", 0):
        status = cli.main(list(map(str, arguments))) if mxrec.get_rank_id() == 0 else 0
    assert not any(from_all_ranks(status))


def ranked(rows, policy):
    """The ids of the model's rows, in the order in which a smaller table takes them."""

    def rank(key):
        merits = -rows[key].uses, -rows[key].last_lookup
        return (*merits[:: 1 if policy == "lfu" else -1], key)

    return sorted(rows, key=rank)


def assert_finds_the_best(scores, ids, rows):
    for query, own_scores, own_ids in zip(QUERIES, scores, ids):
        products = {key: query @ row.weights for key, row in rows.items()}
        best = sorted(products.values(), reverse=True)[:BEST]
        assert_close(own_scores[: len(best)], best)
        assert len(set(own_ids[: len(best)])) == len(best)
        assert_close([products[key] for key in own_ids[: len(best)]], best)
        assert own_ids[len(best) :].tolist() == [-1] * (BEST - len(best))


class Job:
    """A program in a graph and a session of its own, which last as long as `stack`."""

    def __init__(self, stack, case, folder, smaller=False):
        self.case, self.folder, self.saves = case, folder, folder / "saved"
        self.rank, self.ranks = mxrec.get_rank_id(), mxrec.get_rank_size()
        self.runs = 0
        if case["home"] == "servers":
            view = cluster.in_this_process()
            stack.enter_context(view.graph())
            self.sess, self.shards, own = stack.enter_context(view.session()), 2, [0, 1]
        else:
            stack.enter_context(tf.Graph().as_default())
            self.sess = stack.enter_context(tf.Session(config=mxrec.session_config()))
            self.shards, own = self.ranks, [self.rank]

        # Rows of a shard. The top tier holds the steps in flight, and no more.
        rows = (3 * BATCH - 2 * smaller) * self.ranks if case["replacement"] else IDS
        top = (2 if case["replacement"] else 4) * BATCH * self.ranks if case["tiers"] else rows
        lower = {
            f"{tier}_vocabulary_size": (rows - top) // len(case["tiers"]) * self.shards
            for tier in case["tiers"]
        }
        arguments = {"min_used_times": case["admission"], "on_full": case["replacement"] or "error"}
        runs, rule = 1 + (case["optimizer"] == "accumulating"), model.adagrad(RATE)
        self.models = {
            shard: model.Model(DIM, rows, lambda _: [FIRST] * DIM, rule, runs=runs, **arguments)
            for shard in own
        }
        arguments.update(lower, storage_dtype=case["dtype"], preallocate=case["preallocate"])
        if "ssd" in case["tiers"]:
            arguments["ssd_data_path"] = folder / "scratch"
        self.asked = tf.placeholder(tf.int64, [None])
        self.driver = Driver(
            self.sess, DIM, top * self.shards, make=self._make, initializer=FIRST, **arguments
        )
        self._build(self.driver.table)
        self.sess.run([mxrec.get_init_hashtable_op(), tf.global_variables_initializer()])

    def _make(self, name, dim, size, **arguments):
        if self.case["reading"] == "column":
            ids = [feature_column.categorical_column_with_ids("ids")]
            self.columns = feature_column.shared_embedding_columns(
                ids, dim, size, name=name, **arguments
            )
            self.answer = self._look_up(None, self.asked)
            return mxrec.get_existing_tables()[0]
        table = mxrec.get_embedding_table(name, dim, size, **arguments)
        self.answer = mxrec.embedding_lookup(table, self.asked, training=False)
        return table

    def _look_up(self, table, ids):
        if self.case["reading"] == "column":
            return tf.feature_column.input_layer({"ids": ids[:, None]}, self.columns)
        return mxrec.embedding_lookup(table, ids)

    def _build(self, table):
        self.fed = {
            "ids": tf.placeholder(tf.int64, [None, BATCH]),
            "negatives": tf.placeholder(tf.int64, [None, BATCH]),
            "gradient": tf.placeholder(tf.float32, [None, None, DIM]),
        }
        dataset = tf.data.Dataset.from_tensor_slices(self.fed)
        if self.case["reading"] == "look_ahead":
            dataset = mxrec.look_ahead(dataset, {"ids": table})
        self.input = tf.data.make_initializable_iterator(dataset)
        batch = self.input.get_next()
        self.rows = self._look_up(table, batch["ids"])
        if self.case["uncounted"]:
            with tf.control_dependencies([self.rows]):
                negatives = mxrec.embedding_lookup(table, batch["negatives"], count=False)
            self.rows = tf.concat([self.rows, negatives], 0)
        self.bias = tf.get_variable("bias", initializer=0.0)
        loss = tf.reduce_sum(self.rows * batch["gradient"]) + self.bias
        self.update = OPTIMIZERS[self.case["optimizer"]]().minimize(loss)

        self.best = mxrec.top_k(table, QUERIES, BEST)
        self.views = table.describe(KEYS), table.top(BEST), table.sample(8), self.best
        kinds = {"ours": lambda: mxrec.Saver(full_every=9), "stock": tf.train.Saver}
        self.saves_bias = self.case["saver"] in kinds
        if self.saves_bias:
            self.saver = kinds[self.case["saver"]]()
        else:
            self.saver = mxrec.EmbeddingTableSaver([table], max_to_keep=3)

    def whole(self, part="rows", models=None):
        """The rows or the candidates of all shards."""
        own = [getattr(each, part) for each in (models or self.models).values()]
        return {
            k: v for of_rank in from_all_ranks(own) for each in of_rank for k, v in each.items()
        }

    def assert_close(self, actual, expected):
        tolerance = 0.03 if self.case["dtype"] == "bfloat16" else 2e-5
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)

    def train(self):
        """Five runs, so that saves fall between accumulated ones.

        The model must be told each run's victims, so those are planned singly.
        """
        for count in [1] * 5 if self.case["replacement"] else [5]:
            shape, chance = (count, self.ranks, BATCH), np.random.RandomState(self.runs)
            ids = np.take(KEYS, np.int64(chance.random_sample(shape) ** 2 * len(KEYS)))
            # No plan may admit one of these ahead of its step.
            negatives = chance.choice([IDS, *sorted(self.whole())], shape)
            read = np.concatenate([ids, negatives][: 1 + self.case["uncounted"]], 2)
            gradient = eighths(self.runs, *read.shape, DIM)
            own = [array[:, self.rank] for array in (ids, negatives, gradient)]
            self.sess.run(self.input.initializer, dict(zip(self.fed.values(), own)))
            for counted, batch, slopes in zip(ids, read, gradient):
                rows, _ = self.sess.run([self.rows, self.update])
                held = self.driver.keys()
                for shard, each in self.models.items():
                    gone, mine = each.rows.keys() - held, batch % self.shards == shard
                    each.lookup(counted[counted % self.shards == shard].tolist(), gone=gone)
                    here = mine[self.rank]
                    self.assert_close(rows[here], each.read(batch[self.rank][here].tolist()))
                    each.update(each.rows_behind(batch[mine].tolist()), slopes[mine])
            with pytest.raises(tf.errors.OutOfRangeError):
                self.sess.run(self.rows)
            self.runs += count
        self.check()

    def assert_holds(self, contents):
        """Then the model takes these rows, so that rounding does not add up."""
        for shard, each in self.models.items():
            own = {key: row for key, row in contents.items() if key % self.shards == shard}
            assert own.keys() == each.rows.keys()
            for key, row in own.items():
                self.assert_close(row, each.rows[key].weights)
                each.rows[key].weights = np.float64(row)

    def counters(self):
        return {
            name: sum(m.counters[name] for m in self.models.values()) for name in model.COUNTERS
        }

    def check(self):
        """Every way to look at the table shows the model."""
        self.assert_holds(self.driver.contents())
        assert self.driver.stats(*model.COUNTERS) == self.counters()
        rows, waiting = self.whole(), self.whole("candidates")
        described, top, (drawn, probabilities), best = self.sess.run(self.views)
        known = {key: (b"waiting", count) for key, count in waiting.items()}
        known.update((key, (b"present", row.uses)) for key, row in rows.items())
        expected = [known.get(key, (b"absent", 0)) for key in KEYS]
        assert list(zip(described["status"], described["count"])) == expected
        most = sorted((-row.uses, key) for key, row in rows.items())[:BEST]
        assert list(zip(-top[1], top[0])) == most
        total = sum(row.uses**0.75 for row in rows.values())
        assert len(drawn) == 8 * bool(rows)
        assert_close(probabilities, [rows[key].uses ** 0.75 / total for key in drawn])
        assert_finds_the_best(*best, rows)

    def save(self, step):
        if self.saves_bias:
            self.saver.save(self.sess, f"{self.saves}/model", step, write_meta_graph=False)
        else:
            self.saver.save(self.sess, self.saves, step, incremental=self.case["saver"] == "deltas")
        keys, rows = mxrec.read_table(self.saves, "item")
        self.assert_holds(dict(zip(keys.tolist(), rows)))
        return copy.deepcopy(self.models)

    def load(self, saved, step, **options):
        self.models = copy.deepcopy(saved)
        if self.saves_bias:
            saver = mxrec.Saver() if options and self.case["saver"] == "stock" else self.saver
            saver.restore(self.sess, f"{self.saves}/model-{step}", **options)
        else:
            assert self.saver.load(self.sess, self.saves, step, **options) == step
        assert step in (20, mxrec.latest_step(self.saves))
        self.check()


class Export:
    """A job's export and, if that is updatable, a server that follows the job's folder."""

    def __init__(self, stack, job):
        self.stack, self.path, self.server = stack, str(job.folder / "export"), None
        self.updatable = job.case["export"] == "updatable"
        self.rows, self.bias = copy.deepcopy(job.whole()), job.sess.run(job.bias)
        outputs = {
            "rows": job.answer,
            "bias": job.bias + 0,
            "scores": job.best[0],
            "ids": job.best[1],
        }
        mxrec.export_saved_model(
            job.sess, self.path, {"asked": job.asked}, outputs, updatable=self.updatable
        )
        self.start(job)

    def start(self, job):
        """A new server has what was exported, but for what has been erased."""
        if self.updatable:
            self.server = self.stack.enter_context(
                mxrec.serving.LiveModel(self.path, job.saves, None)
            )
        served = (
            self.server.predict(asked=KEYS)
            if self.server
            else by_session(self.path, {"asked": KEYS})
        )
        self._check(served, self.rows, self.bias)

    def follow(self, job):
        """Call it when the job is as its latest save."""
        if self.server:
            assert self.server.refresh() == mxrec.latest_step(job.saves)
            bias = job.sess.run(job.bias) if job.saves_bias else self.bias
            self._check(self.server.predict(asked=KEYS), job.whole(), bias)

    @staticmethod
    def _check(served, rows, bias):
        expected = [rows[key].weights if key in rows else np.zeros(DIM) for key in KEYS]
        np.testing.assert_array_equal(served["rows"], np.float32(expected))
        assert served["bias"] == bias
        assert_finds_the_best(served["scores"], served["ids"], rows)


class Course:
    """A job's life. `saved` has its models at each step."""

    def __init__(self, stack, case, folder):
        self.stack, self.case, self.folder = stack, case, folder
        self.job, self.export, self.saved, self.step = Job(stack, case, folder), None, {}, None

    def go_on(self, step):
        self.job.train()
        self.saved[step], self.step = self.job.save(step), step
        self.follow()

    def follow(self):
        if self.export:
            self.export.follow(self.job)

    def resume(self, step, **options):
        self.job.load(self.saved[step], step, **options)

    def run(self):
        self.go_on(10)
        self.go_on(20)
        if self.case["export"]:
            self.export = Export(self.stack, self.job)
        self.go_on(30)
        evicted = any(from_all_ranks(self.job.counters()["evicted"]))
        assert evicted == bool(self.case["replacement"]) or self.case["admission"]
        if self.case["rollback"]:
            self.resume(20)
            self.go_on(25)
        if self.case["then"]:
            getattr(self, self.case["then"])()
        self.go_on(40)
        self.job.train()
        self.resume(20 if self.case["then"] == "erase" else 40)
        self.go_on(50)

    def erase(self):
        """The trainer goes on, and drops the ids only afterwards. Each query loses its best row."""
        job, listed = self.job, self.folder / f"erased-{self.job.rank}.txt"
        ids = [*sorted(job.whole())[::3], *sorted(job.whole("candidates"))[::3]]
        for rows in filter(None, [job.whole(), self.export and self.export.rows]):
            scores = QUERIES @ np.transpose([row.weights for row in rows.values()])
            ids += np.take(list(rows), scores.argmax(axis=1)).tolist()
        listed.write_text("".join(f"{key}\n" for key in ids))
        exports = ["--export", self.export.path] if self.export else []
        command("erase", job.saves, "--table", "item", "--ids", listed, *exports)
        for models in [job.models, *self.saved.values()]:
            for each in models.values():
                each.remove(ids)
        job.driver.remove(ids)
        self.follow()
        if self.export:
            self.export.rows = {k: row for k, row in self.export.rows.items() if k not in ids}
            self.export.start(job)
            self.follow()

    def convert(self):
        rows = self.job.whole()
        kept, source = len(rows) // 2 + 1, self.job.saves
        self.job.saves = self.folder / "converted"
        command("convert", source, self.job.saves, "--keep-top", kept)
        for each in self.saved[self.step].values():
            each.remove(ranked(rows, "lfu")[kept:])
        self.resume(self.step)
        if self.export and self.export.updatable:
            self.export.start(self.job)
            self.follow()

    def shrink(self):
        """A new program, with a smaller table, goes on in the same folder."""
        policy, runs = self.case["replacement"] or "lru", self.job.runs
        self.job = Job(self.stack, {**self.case, "replacement": policy}, self.folder, smaller=True)
        self.job.runs = runs
        for shard, each in self.saved[self.step].items():
            each.size, each.on_full = self.job.models[shard].size, policy
            left_out = ranked(each.rows, policy)[each.size :]
            each.remove(left_out)
            each.counters["evicted"] += len(left_out)
        self.resume(self.step, on_overflow=policy)


def run(case, folder):
    config = folder / f"{mxrec.get_rank_id()}.toml"
    folder.mkdir(exist_ok=True)
    backend = "device" if case["home"] == "device" else "native"
    config.write_text(toml.dumps({"mxrec": {"backend": backend, "timeout_secs": 120}}))
    mxrec.init(config)
    try:
        with contextlib.ExitStack() as stack:
            if refusal(case):
                with pytest.raises((ValueError, tf.errors.OpError), match=refusal(case)):
                    Job(stack, case, folder).train()
            else:
                Course(stack, case, folder).run()
    finally:
        mxrec.shutdown()


def run_all(cases, folder):
    for number, case in enumerate(cases):
        print(case, flush=True)  # A failure shows the job's output.
        run(case, folder / str(number))


def one_process_cases():
    """The first meet the most pairs, so the others are left to the slow tests."""
    for number, case in enumerate(draw(SEED)[: None if IS_NEWEST else 2]):
        marks = [pytest.mark.slow] if number >= 6 and not refusal(case) else []
        yield pytest.param(case, marks=marks, id="-".join(map(str, case.values())))


@pytest.mark.parametrize("case", list(one_process_cases()))
def test_in_one_process(case, tmp_path):
    run(case, tmp_path)


@newest_only
@pytest.mark.slow
def test_on_two_ranks(tmp_path):
    launch(
        2, run_all, draw(SEED + 1, home=["native", "device"])[:RANK_CASES], tmp_path, timeout=600
    ).results()
