"""`mxrec erase` on exports, and what their followers serve afterwards."""

import shutil
import time

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.commands import stored
from tests.commands.stored import BIG
from tests.environment import ROOT, newest_only
from tests.serving.jobs import DEFAULT, Job

GOING = [BIG[0], BIG[7]]


@pytest.fixture
def job(native_sess, tmp_path):
    made = Job(native_sess, tmp_path / "ckpt", {"item": 5, "user.a-b": 2})
    made.put(BIG[:20])
    made.save(1)
    return made


@pytest.fixture
def alone(native_sess, tmp_path):
    """A job with one table, so that no other has the ids."""
    made = Job(native_sess, tmp_path / "ckpt", {"item": 5})
    made.put(BIG[:20])
    made.save(1)
    return made


def served(export, ids, name="ids"):
    with tf.Graph().as_default(), tf.Session() as sess:
        signature = tf.saved_model.load(sess, ["serve"], str(export)).signature_def
        inputs, outputs = signature["serving_default"].inputs, signature["serving_default"].outputs
        return sess.run({k: v.name for k, v in outputs.items()}, {inputs[name].name: ids})


def assert_serves_all_but(going, before, after, table="item", default=DEFAULT):
    for name, rows in before.items():
        expected = rows.copy()
        if name == table:
            assert not np.allclose(rows[going], default)
            np.testing.assert_allclose(after[name][going], default, atol=1e-6)
            expected[going] = after[name][going]
        np.testing.assert_array_equal(after[name], expected)


def test_exports_of_every_kind_lose_the_ids_and_no_bit_else(alone, tmp_path, erase):
    kinds = {
        alone.folder / "export" / "best" / "1": {},
        tmp_path / "live" / "1": {"updatable": True, "quantize": "int8"},
        tmp_path / "live" / "2": {"updatable": True},
        tmp_path / "small": {"quantize": "bfloat16"},
    }
    asked = [*BIG[:22], -1, 0]
    before = {path: served(alone.export(path, **kind), asked) for path, kind in kinds.items()}
    marks = stored.traces(stored.everything(alone.folder), GOING)
    assert all(stored.holding(path, marks) for path in kinds)
    # What killed exports leave: one of mxrec's, and one of an Estimator's.
    for left in (tmp_path / ".mxrec-export-0123456789abcdef", alone.folder / "temp-1/variables"):
        left.mkdir(parents=True)
        (left / "0.ids").write_bytes(np.int64(GOING).tobytes())

    said = erase(alone.folder, GOING, "--export", tmp_path / "live", tmp_path / "small")
    assert said.count("erased 2 ids from the export") == 4
    assert stored.holding(tmp_path, marks) == []
    for path, rows in before.items():
        assert_serves_all_but([0, 7], rows, served(path, asked))
    erased = stored.files(tmp_path)
    assert erase(alone.folder, GOING, "--export", tmp_path / "live").count("none is in") == 3
    assert stored.files(tmp_path) == erased

    erase(alone.folder, BIG, "--export", tmp_path / "live" / "2")
    for path in (alone.folder / "export" / "best" / "1", tmp_path / "live" / "2"):
        assert (served(path, BIG)["item"] == np.float32(DEFAULT)).all()


@newest_only
def test_followers_drop_the_rows_and_go_on_following(job, tmp_path, erase):
    export = job.export(tmp_path / "export", updatable=True)
    with mxrec.serving.LiveModel(export, job.folder, poll_secs=None) as running:
        job.put([BIG[0], BIG[21]])
        job.save(2)
        running.refresh()
        job.assert_served(running.predict)
        erase(job.folder, GOING, "--export", export)
        for rows in (job.saved[1]["item"], job.saved[2]["item"]):
            for key in GOING:
                del rows[key]
        assert running.refresh() == 2
        job.assert_served(running.predict, 2)
        with mxrec.serving.LiveModel(export, job.folder, poll_secs=None) as restarted:
            assert restarted.step is None
            job.load(2)
            job.put(BIG[22:24])
            job.save(3)
            for model in (running, restarted):
                assert model.refresh() == 3
                job.assert_served(model.predict)


@newest_only
def test_an_export_loads_wherever_the_run_is_killed(alone, tmp_path, erase):
    marks = stored.traces(stored.everything(alone.folder), GOING)
    erase(alone.folder, GOING)
    export = alone.export(alone.folder / "export")
    before = served(export, BIG)
    outcomes = set()
    for files in stored.moments_of(lambda: erase(alone.folder, GOING), export):
        stored.put_back(export, files)
        outcomes.add(served(export, BIG)["item"].tobytes())
        erase(alone.folder, GOING)
        assert stored.holding(alone.folder, marks) == []
        assert sorted(p.name for p in export.glob("[!.]*")) == ["saved_model.pb", "variables"]
        assert_serves_all_but([0, 7], before, served(export, BIG))
    assert outcomes == {before["item"].tobytes(), served(export, BIG)["item"].tobytes()}


def test_the_exports_of_releases(tmp_path, erase):
    folder = shutil.copytree(ROOT / "tests/serving/released", tmp_path / "released")
    erase(folder / "ckpt", [9], "--export", folder / "export")
    assert served(folder / "export", [1, 9])["rows"].tolist() == [[1.0], [0.0]]

    variables = tmp_path / "sorted" / "variables"
    shutil.copytree(ROOT / "tests/estimator/stored/sorted_export", variables)
    names = [name for name, _ in tf.train.list_variables(str(variables / "variables"))]

    def load():
        return {name: tf.train.load_variable(str(variables / "variables"), name) for name in names}

    before, ids = load(), next(name for name in names if name.endswith("/ids"))
    erase(tmp_path / "sorted", before[ids][1:2], table=ids[len("mxrec_") : -len("/ids")])
    for name, value in load().items():
        is_own = name.startswith(ids[: -len("ids")])
        np.testing.assert_array_equal(
            value, np.delete(before[name], 1, 0) if is_own else before[name]
        )


def test_a_damaged_or_unfinished_export_is_an_error(alone, erase):
    export = alone.export(alone.folder / "export")
    for path in export.glob("variables/*data*"):
        path.write_bytes(path.read_bytes()[:50])
    assert f"delete {export}" in erase(alone.folder, GOING, status=1)
    shutil.rmtree(export)
    recent = alone.folder / f"temp-{int(time.time())}" / "variables"
    recent.mkdir(parents=True)
    (recent / "part-0").write_bytes(b"")
    assert "pass --force" in erase(alone.folder, GOING, "--timeout-secs", 0, status=1)
    erase(alone.folder, GOING, "--force")
    assert not recent.parent.exists()
