"""Random table operations, saves, loads, wrong times and Ctrl-C agree with the model."""

import collections
import contextlib
import copy
import os
import signal
import sys
import tempfile

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from hypothesis import settings, stateful
from hypothesis import strategies as st

import mxrec
from tests import model
from tests.driver import INT64_MAX, INT64_MIN, Driver, assert_close, eighths
from tests.environment import IS_NEWEST, newest_only, oldest_and_newest

SIZE = 7
LONGEST_BATCH = 11
KEPT = 3
MOMENTS = 25  # The places in a save or a load at which Ctrl-C may come.
PADDING = 3
EPOCH = 1_000_000
IDS = [0, 1, 2, PADDING, 4, 5, -1, -2, INT64_MIN, INT64_MAX] + [n << 32 for n in range(1, 7)]

RULES = {
    "adamw": (lambda: mxrec.AdamWOptimizer(0.1, 0.5), model.adamw(0.1, 0.5)),
    "adamw-row": (
        lambda: mxrec.AdamWOptimizer(0.1, bias_correction="row"),
        model.adamw(0.1, per_row=True),
    ),
    "adam": (lambda: mxrec.AdamOptimizer(0.1), model.adam(0.1)),
    "momentum": (lambda: mxrec.MomentumOptimizer(0.125, 0.5), model.momentum(0.125, 0.5)),
    "row-wise": (lambda: mxrec.RowWiseAdagradOptimizer(0.1), model.adagrad(0.1, row_wise=True)),
    "accumulating": (
        lambda: mxrec.RMSPropOptimizer(0.1, centered=True, accumulation_steps=2),
        model.rmsprop(0.1, centered=True),
    ),
    "ftrl": (
        lambda: mxrec.FtrlOptimizer(0.5, l1_regularization_strength=0.25),
        model.ftrl(0.5, l1=0.25),
    ),
}

seeds = st.integers(0, 2**16)
ticks = st.sampled_from([1, 0, 2, -3])


def with_ctrl_c(work, moment=None):
    """Calls `work`, and presses Ctrl-C at that call into mxrec. Gives how many calls there were."""
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        if event == "call" and frame.f_globals.get("__name__", "").startswith("mxrec."):
            calls += 1
            if calls == moment:
                os.kill(os.getpid(), signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.setprofile(count)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            work()
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)
    return calls


class TableMachine(stateful.RuleBasedStateMachine):
    """A job on one table. `first` has the initial value of each id that it may meet.

    With `tiers`, which are table arguments, its top tier holds one batch and no more.
    """

    def __init__(self, dim, size, rule, first, arguments, tiers=None):
        super().__init__()
        make_optimizer, model_rule = RULES[rule]
        optimizer = make_optimizer()
        runs = optimizer.get_config()["accumulation_steps"]
        self.dim, self.size, self.ids = dim, size, list(first)
        self.now = EPOCH
        self.new_model = lambda: model.Model(
            dim, size, first.get, model_rule, runs=runs, **arguments
        )
        self.model = self.new_model()
        self.folder = tempfile.TemporaryDirectory()
        self.step = 0  # That of the last save or load.
        self.saved = {}  # The model at each of the steps that must still be there.
        self.highest = 0
        self.calls = {}  # How long the last whole save and load were.
        self.events = collections.Counter()
        self.regrets = []
        self.sess = tf.Session(graph=tf.Graph())
        top = size if tiers is None else LONGEST_BATCH
        self.longest = max(LONGEST_BATCH, top // 2)
        self.driver = Driver(self.sess, dim, top, optimizer, **arguments, **tiers or {})
        with self.sess.graph.as_default():
            self.saver = mxrec.EmbeddingTableSaver([self.driver.table], max_to_keep=KEPT)

    def teardown(self):
        self.sess.close()
        self.folder.cleanup()

    def batch(self, seed):
        """From a seed, as drawn lists are too short and alike to fill a table often."""
        random = np.random.RandomState(seed)
        places = random.random_sample((seed + 5) % self.longest) ** 1.5 * len(self.ids)
        return [self.ids[int(place)] for place in places]

    @stateful.initialize(wrong=st.booleans())
    def leave_the_wall_clock(self, wrong):
        self.look_up([self.ids[0]] * 3, self.now + wrong * model.FAR_FUTURE)

    def look_up(self, ids, now, gradients=None):
        """Makes one training lookup in the table and the model, unless both refuse it."""
        try:
            if gradients is None:
                rows = self.driver.lookup(ids, now, padding_id=PADDING)
            else:
                rows = self.driver.step(ids, gradients, now, padding_id=PADDING)
        except tf.errors.ResourceExhaustedError:
            with pytest.raises(model.Full):
                self.model.lookup(ids, now, PADDING)
            return
        gone = self.model.rows.keys() - self.driver.keys()
        assert_close(rows, self.model.lookup(ids, now, PADDING, gone))
        self.regrets += self.model.regrets
        if gradients is not None:
            self.model.update(self.model.rows_behind(ids, PADDING), gradients)

    @stateful.rule(seed=seeds, tick=ticks)
    def lookup(self, seed, tick):
        self.now += tick
        self.look_up(self.batch(seed), self.now)

    @stateful.rule(seed=seeds)
    def lookup_at_a_wrong_time(self, seed):
        self.look_up(self.batch(seed), self.now + model.FAR_FUTURE)

    @stateful.rule(seed=seeds, tick=ticks)
    def train(self, seed, tick, reverse=False):
        self.now += tick
        ids = self.batch(seed)[:: -1 if reverse else 1]
        gradients = eighths(seed + reverse, len(ids), self.dim)
        if (seed + reverse) % 5 == 4:
            gradients[:1, -1] = np.nan
        self.look_up(ids, self.now, gradients)

    @stateful.rule(seed=seeds)
    def train_twice(self, seed):
        """Only a row's second step shows its optimizer state."""
        self.train(seed, 0)
        self.train(seed, 1, reverse=True)

    @stateful.rule(seed=seeds)
    def read(self, seed):
        ids = self.batch(seed)
        assert_close(self.driver.read(ids), self.model.read(ids))

    @stateful.rule(seed=seeds)
    def upsert(self, seed):
        keys = self.batch(seed)[:4]
        values = eighths(seed, len(keys), self.dim)
        try:
            self.model.upsert(keys, values)
        except model.Full:
            with pytest.raises(tf.errors.ResourceExhaustedError):
                self.driver.upsert(keys, values)
        else:
            self.driver.upsert(keys, values)

    @stateful.rule(seed=seeds)
    def remove(self, seed):
        keys = self.batch(seed)[:10]
        self.driver.remove(keys)
        self.model.remove(keys)

    @stateful.precondition(lambda self: len(self.model.rows) == self.size and self.now % 2)
    @stateful.rule()
    def clear(self):
        self.driver.clear()
        self.model.clear()

    @stateful.rule(ahead=st.sampled_from([None, 0, 1, 3]))
    def evict(self, ahead):
        now = None if ahead is None else self.now + ahead
        assert self.driver.evict(now) == self.model.evict(now)

    def interrupt(self, kind, work, seed):
        """Presses Ctrl-C somewhere in the work, if it is known how long that is."""
        with_ctrl_c(work, seed % MOMENTS * self.calls.get(kind, 0) // MOMENTS + 1)

    def stored(self):
        """The folder's newest step, as a dictionary."""
        keys, values = mxrec.read_table(self.folder.name, "item")
        return dict(zip(keys.tolist(), values))

    @stateful.rule(seed=seeds, incremental=st.booleans(), evict=st.booleans(), ctrl_c=st.booleans())
    def save(self, seed, incremental, evict, ctrl_c):
        step = self.step + 1 + seed % 4
        step += step == self.highest
        gone_back = self.step < max(self.saved, default=0)
        if gone_back:
            self.look_up([], self.now)  # Without training it would be no rollback.

        def save(evict):
            self.saver.save(self.sess, self.folder.name, step, incremental=incremental, evict=evict)

        if ctrl_c and self.saved:
            self.interrupt("save", lambda: save(False), seed)
            self.agrees()
            latest, stored = mxrec.latest_step(self.folder.name), self.stored()
            possible = [self.saved[latest]] if latest in self.saved else []
            possible += [self.model] if latest == step else []
            assert any(same_rows(stored, each.contents()) for each in possible)
            self.events["save stopped" if latest != step else "save ended"] += 1
        self.calls["save"] = with_ctrl_c(lambda: save(evict))
        if evict:
            self.model.evict()
        assert mxrec.latest_step(self.folder.name) == step
        assert same_rows(self.stored(), self.model.contents())

        earlier = sorted(self.saved)[1 - KEPT :]
        if gone_back:
            earlier = [self.step] if step < max(self.saved) else []
            self.events["rollback"] += len(earlier)
        self.saved = {**{key: self.saved[key] for key in earlier}, step: copy.deepcopy(self.model)}
        self.step, self.highest = step, max(self.highest, step)

    @stateful.precondition(lambda self: self.saved)
    @stateful.rule(seed=seeds, back=st.integers(0, KEPT - 1), ctrl_c=st.booleans())
    def load(self, seed, back, ctrl_c):
        step = sorted(self.saved)[max(0, len(self.saved) - 1 - back)]

        def load():
            assert self.saver.load(self.sess, self.folder.name, step if back else None) == step

        if ctrl_c:
            self.interrupt("load", load, seed)
            self.check_after_ctrl_c(self.saved[step], trains=seed % 2)
        self.calls["load"] = with_ctrl_c(load)
        self.model, self.step = copy.deepcopy(self.saved[step]), step

    def check_after_ctrl_c(self, loaded, trains):
        """The table is as it was, or whole, or else empty and refused by saves until it trains."""
        contents = self.driver.contents()
        if any(same_rows(contents, each.contents()) for each in (self.model, loaded)):
            return
        self.events["load stopped"] += 1
        self.model = self.new_model()
        self.agrees()
        with tempfile.TemporaryDirectory() as other:
            with pytest.raises(RuntimeError, match="load"):
                self.saver.save(self.sess, other, 0)
            if trains:
                self.train_twice(6)
                self.saver.save(self.sess, other, 0, evict=False)
                self.agrees()

    @stateful.invariant()
    def agrees(self):
        self.driver.assert_holds(self.model.contents())
        expected = dict(self.model.counters, size=len(self.model.rows), capacity=self.size)
        assert self.driver.stats(*expected) == expected


def same_rows(first, second):
    return first.keys() == second.keys() and np.allclose(
        [first[key] for key in second], list(second.values()), rtol=1e-4, atol=2e-5
    )


def initial_values(ids, dim):
    """Initial values depend only on the table's name and the id, so a larger table has them."""
    with tf.Session(graph=tf.Graph()) as sess:
        return dict(zip(ids, Driver(sess, dim, len(ids)).lookup(ids)))


@pytest.mark.parametrize(
    "dim, rule, on_full, min_used_times",
    [
        (1, "adamw", "default", 2),
        (7, "adamw-row", "lru", None),
        (16, "ftrl", "lfu", None),
        (33, "row-wise", "error", 2),
        (512, "adam", "lru", 3),
        (16, "momentum", "default", None),
    ],
)
def test_random_operations_agree_with_the_model(runtime, dim, rule, on_full, min_used_times):
    first = initial_values(IDS, dim)
    arguments = {
        "on_full": on_full,
        "min_used_times": min_used_times,
        "max_cold_secs": 2,
        "default_value": 0.5,
    }
    stateful.run_state_machine_as_test(
        lambda: TableMachine(dim, SIZE, rule, first, arguments),
        settings=settings(max_examples=3 if IS_NEWEST else 1, stateful_step_count=60),
    )


@newest_only
@pytest.mark.parametrize(
    "dim, rule, on_full, min_used_times",
    [(3, "adamw-row", "lru", 2), (20, "accumulating", "error", None)],
)
def test_random_operations_on_tiers_agree_with_the_model(
    runtime, tmp_path, dim, rule, on_full, min_used_times
):
    first = initial_values([*IDS, *range(100, 130)], dim)
    arguments = {"on_full": on_full, "min_used_times": min_used_times, "max_cold_secs": 6}
    tiers = {"ssd_vocabulary_size": 17, "ssd_data_path": tmp_path, "preallocate": False}
    tiers["host_vocabulary_size"] = 2
    stateful.run_state_machine_as_test(
        lambda: TableMachine(dim, LONGEST_BATCH + 19, rule, first, arguments, tiers),
        settings=settings(max_examples=2 if IS_NEWEST else 1, stateful_step_count=60),
    )


@pytest.mark.slow
@oldest_and_newest
@pytest.mark.parametrize(
    "rule, on_full, min_used_times", [("momentum", "lru", None), ("accumulating", "lfu", 2)]
)
def test_a_long_job_on_a_table_that_samples_its_victims(runtime, rule, on_full, min_used_times):
    random = np.random.RandomState(0)
    first = initial_values([*IDS, *random.randint(100, 2**62, 1200).tolist()], 2)
    arguments = {"on_full": on_full, "min_used_times": min_used_times, "max_cold_secs": 8}
    job = TableMachine(2, 300, rule, first, arguments)

    def seed():
        return random.randint(2**16)

    def chance(share=0.5):
        return bool(random.random_sample() < share)

    events = [
        lambda: job.lookup_at_a_wrong_time(seed()),
        lambda: job.upsert(seed()),
        lambda: job.remove(seed()),
        lambda: job.evict(None),
        *[lambda: job.save(seed(), chance(0.8), chance(), chance())] * 3,
        *[lambda: job.load(seed(), random.randint(KEPT), chance(0.8))] * 2,
    ]
    try:
        job.leave_the_wall_clock(wrong=True)
        job.save(0, False, True, False)
        for _ in range(6):
            job.train(seed(), 0)
        for _ in range(KEPT):
            job.save(3, True, True, False)
        for _ in range(80):
            job.train(seed(), random.choice([1, 2, -1]))
            events[random.randint(len(events))]()
            job.agrees()
        for moment in range(MOMENTS):
            job.train(seed(), 1)
            job.load(moment, 0, ctrl_c=True)
    finally:
        job.teardown()
    assert all(job.events[kind] for kind in ("rollback", "save stopped", "load stopped")), (
        job.events
    )
    # Chance would give a half, and a table that looked at every row nothing.
    assert len(job.regrets) > 300 and np.mean(job.regrets) < 0.1
    assert any(job.regrets) or on_full == "lfu"  # So many rows have the lowest count that all tie.
