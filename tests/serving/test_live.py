"""A live model ends up equal to the newest step, and is never wrong on the way."""

import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf

from mxrec.checkpoint.coordination import ordering_lock
from mxrec.format import writing
from mxrec.io import connection
from mxrec.serving import LiveModel, follower, protocol
from tests.driver import INT64_MAX, INT64_MIN
from tests.environment import needs_eager, newest_only, oldest_and_newest
from tests.serving.jobs import Job, actions_of, damage

TWO = {"item": 3, "user.v-2": 4}


def overlaid(model):
    return max(table.overlaid for table in model._versions.current.status().tables)


def test_it_follows_deltas_whole_saves_pruning_and_rollbacks(sess, tmp_path, warnings_logged):
    job = Job(sess, tmp_path / "ckpt", TWO, max_to_keep=2)
    job.put([*range(40), INT64_MIN, INT64_MAX])
    job.save(1)
    with LiveModel(job.export(tmp_path / "export", updatable=True), job.folder, None) as model:
        actions = actions_of(model)

        def saved(*steps, whole=()):
            """Whether the model reached the last of them by deltas alone."""
            before, actions[:] = model.step, []
            for step in steps:
                job.churn()
                job.save(step, step in whole)
            job.assert_served(model.predict, before)
            assert model.refresh() == model.step == steps[-1]
            job.assert_served(model.predict)
            return protocol.SWAP not in actions

        assert model.step == model.refresh() == 1 and not actions
        assert saved(2) and saved(3, 4, 5)
        assert not saved(6, whole=[6]) and saved(7)
        assert not saved(8, 9, 10, whole=[9]) and not (job.folder / "mxrec-7").exists()
        assert saved(20)
        job.load(10)
        assert not saved(11) and saved(12)
        job.churn()
        job.save(12)  # The same number, with other rows.
        assert model.refresh() == 12
        job.assert_served(model.predict)
        assert model.predict(ids=[])["item"].shape == (0, 3)
    assert len(warnings_logged) == 1 and "abandons" in warnings_logged[0]
    with pytest.raises(RuntimeError, match="is closed"):
        model.predict(ids=[1])


@oldest_and_newest
@pytest.mark.parametrize("change", ["put", "remove"])
def test_an_export_of_changed_tables_is_at_no_step(native_sess, tmp_path, change):
    job = Job(native_sess, tmp_path / "ckpt")
    job.put(range(5))
    job.save(1)
    getattr(job, change)([4])
    with LiveModel(job.export(tmp_path / "export", updatable=True), job.folder, None) as model:
        assert model.step is None
        job.assert_served(model.predict)
        assert model.refresh() == 1
        job.assert_served(model.predict, 1)


@newest_only
def test_an_export_waits_for_a_save_and_is_at_its_step(native_sess, tmp_path, monkeypatch):
    job, awaited = Job(native_sess, tmp_path / "ckpt"), threading.Event()
    job.churn()
    publish, wait = writing.publish, ordering_lock.wait
    monkeypatch.setattr(writing, "publish", lambda *a: awaited.wait(60) and publish(*a))
    job.saver.save(native_sess, job.folder, 1, wait=False)
    monkeypatch.setattr(ordering_lock, "wait", lambda **k: awaited.set() or wait(**k))
    try:
        path = job.export(tmp_path / "export", updatable=True)
    finally:
        awaited.set()
    with LiveModel(path, job.folder, None) as model:
        assert model.step == 1


@newest_only
def test_it_starts_while_the_store_is_down_and_outlives_a_chdir(
    native_sess, tmp_path, warnings_logged, monkeypatch
):
    job = Job(native_sess, f"memory://{tmp_path.name}/ckpt")
    job.churn()
    job.save(1)
    path = job.export(tmp_path / "export", updatable=True)
    job.churn()
    job.save(2)
    with mock.patch.object(connection, "_connected", side_effect=TimeoutError):
        model = LiveModel(path, job.folder, 3600)
        job.assert_served(model.predict, 1)
        with pytest.raises(OSError, match="ckpt.*TimeoutError"):
            model.refresh()
    with model:
        assert model.refresh() == 2 and "keeps its rows" in warnings_logged[0]

    monkeypatch.chdir(tmp_path)
    with LiveModel(path, "local", None) as model:
        monkeypatch.chdir(path)
        job.folder = tmp_path / "local"
        job.save(3)
        assert model.refresh() == 3


@oldest_and_newest
def test_what_cannot_be_followed_changes_no_table(native_sess, tmp_path, warnings_logged):
    job = Job(native_sess, tmp_path / "ckpt", TWO)
    job.churn()
    with LiveModel(job.export(tmp_path / "export", updatable=True), job.folder, None) as model:
        assert model.refresh() is None and model.refresh() is None
        assert len(warnings_logged) == 1 and "no complete checkpoint" in warnings_logged[0]
        job.save(1)
        model.refresh()
        for step, pattern in [(2, "*.rows.values.npy"), (3, "*.rows.values.npy"), (4, "*.json")]:
            job.churn()
            job.save(step, whole=step == 3)
            damage(job.folder, step, pattern)  # The second table's.
            with pytest.raises(ValueError, match=f"mxrec-{step}.* damaged"):
                model.refresh()
            assert model.step == step - 1
            job.assert_served(model.predict, step - 1)
            damage(job.folder, step, pattern)
            assert model.refresh() == step

        for step, dims, message in [
            (5, {"item": 3}, '"user.v-2": it is not in step 5'),
            (6, {**TWO, "user.v-2": 5}, "dimension 4 in the export, and 5 in step 6"),
        ]:
            with tf.Graph().as_default(), tf.Session() as sess:
                Job(sess, job.folder, dims).save(step)
            with pytest.raises(ValueError, match=message):
                model.refresh()
            job.assert_served(model.predict, 4)

        for inputs in [{}, {"ids": [1], "x": 1}, {"ids": [1.5]}, {"ids": [2**63]}, {"ids": [[1]]}]:
            with pytest.raises(ValueError, match="input"):
                model.predict(**inputs)
    for arguments in [(tmp_path, job.folder), (tmp_path / "export", job.folder, 0)]:
        with pytest.raises(ValueError, match="SavedModel|poll_secs"):
            LiveModel(*arguments)


@newest_only
def test_a_thread_follows_and_warns_once(native_sess, tmp_path, warnings_logged, monkeypatch):
    job = Job(native_sess, tmp_path / "staging")
    job.churn()
    path, outcomes = job.export(tmp_path / "export", updatable=True), queue.Queue()
    for step in (1, 2):
        job.churn()
        job.save(step)
    damage(job.folder, 2)
    shutil.copytree(job.folder / "mxrec-1", tmp_path / "ckpt/mxrec-1")
    attempt = follower.Follower.try_refresh
    monkeypatch.setattr(follower.Follower, "try_refresh", lambda *a: outcomes.put(attempt(*a)))

    def wait_for(outcome):
        while outcomes.get(timeout=60) != outcome:
            pass

    with LiveModel(path, tmp_path / "ckpt", 0.01) as model:
        assert model.step == 1
        (job.folder / "mxrec-2").rename(tmp_path / "ckpt/mxrec-2")
        for _ in range(3):
            wait_for(None)
        assert len(warnings_logged) == 1 and "damaged" in warnings_logged[0]
        damage(tmp_path / "ckpt", 2)
        wait_for(2)
        job.assert_served(model.predict)
    assert "mxrec-follower" not in [thread.name for thread in threading.enumerate()]


@oldest_and_newest
def test_requests_beside_churn_see_whole_rows_in_bounded_memory(native_sess, tmp_path, monkeypatch):
    monkeypatch.setattr(follower, "_LEAST_OVERLAY_BYTES", 3000 * (72 + 8 * 9))
    monkeypatch.setattr(protocol, "_STAGE_BYTES", 1 << 15)
    job, lasting = Job(native_sess, tmp_path / "ckpt", {"item": 16}), np.arange(2000)
    job.put(lasting, 1.0)
    job.save(1)
    model = LiveModel(job.export(tmp_path / "export", updatable=True), job.folder, None)
    actions, done = actions_of(model), threading.Event()

    def ask():
        latest = np.ones(len(lasting))
        while not done.is_set():
            rows = model.predict(ids=lasting)["item"]
            assert (rows == rows[:, :1]).all() and (rows[:, 0] >= latest).all()
            latest = rows[:, 0]

    with model, ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            for step in range(2, 22):
                job.remove(np.arange(500) + 10_000 * (step - 1))
                job.put(
                    [*job.random.permutation(2000)[:500], *np.arange(500) + 10_000 * step], step
                )
                job.save(step)
                model.refresh()
                assert overlaid(model) <= 3000
        finally:
            done.set()
        asking.result()
        job.assert_served(model.predict)
    assert 2 <= actions.count(protocol.SWAP) <= 8


@newest_only
def test_any_sequence_of_deaths_and_restarts_ends_at_the_newest_step(
    native_sess, tmp_path, monkeypatch
):
    monkeypatch.setattr(protocol, "_PUT_BYTES", 200)
    monkeypatch.setattr(protocol, "_STAGE_BYTES", 400)
    job, random = Job(native_sess, tmp_path / "ckpt", TWO), np.random.RandomState(1)
    job.churn()
    job.save(0)
    model = LiveModel(job.export(tmp_path / "export", updatable=True), job.folder, None)
    fate, line, step = {}, [0], 0

    def call(name, request):
        nonlocal model
        fate["in"] -= 1
        if fate["in"] == 0 and fate["is"] == "restart":
            model.close()
            model = LiveModel(tmp_path / "export", job.folder, None)
        elif fate["in"] == 0 and fate["is"] == "rival":
            model.refresh()
        answer = model._versions.current.call(name, request)
        if fate["in"] == 0 and fate["is"] == "death":
            raise KeyboardInterrupt
        return answer

    for turn in range(32):
        step += 1
        if turn % 4 == 3:  # A rollback, also under a server that was left halfway.
            del line[random.randint(max(len(line) - 2, 1), len(line) + 1) :]
            job.load(line[-1])
        job.churn(10)
        job.save(step, whole=random.rand() < 0.15)
        line.append(step)
        fate["is"] = random.choice(["death", "restart", "rival"], p=[0.8, 0.08, 0.12])
        fate["in"] = random.randint(1, 16)
        try:
            assert follower.Follower(call, "it", job.folder).refresh() == model.step == step
        except KeyboardInterrupt:
            continue
        job.assert_served(model.predict)
    model.close()


@needs_eager
def test_each_copy_that_tensorflow_2_loads_is_updated_alone(start, tmp_path):
    start()
    with tf.Graph().as_default(), tf.Session() as sess:
        job = Job(sess, tmp_path / "ckpt")
        job.churn()
        job.save(1)
        path = job.export(tmp_path / "export", updatable=True)
        job.churn()
        job.save(2, whole=True)
    loaded = [tf2.saved_model.load(str(path)) for _ in range(2)]

    def call(name, request):
        return loaded[0].signatures[name](request=tf.constant([request]))["answer"].numpy()[0]

    assert follower.Follower(call, "it", job.folder).refresh() == 2
    with tf.Graph().as_default(), tf.Session() as sess:
        earlier, job = job, Job(sess, job.folder)
        job.saved, job.seen = earlier.saved, earlier.seen
        job.load(2)
        job.churn()
        job.save(3)
    assert follower.Follower(call, "it", job.folder).refresh() == 3
    for model, step in zip(loaded, (3, 1)):
        signature = model.signatures["serving_default"]
        job.assert_served(lambda ids, ask=signature: ask(ids=tf.constant(ids)), step)
