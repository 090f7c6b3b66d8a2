"""The examples of serving, and what quantization does to the demo's error."""

import json
import os
import re
import runpy
import signal
import socket
import subprocess
import sys
import time
from http.client import HTTPConnection
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.environment import ROOT, newest_only
from tests.examples.scripts import changed_config, run_example
from tests.serving.stock import by_session

pytestmark = newest_only


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    return folder, run_example("movielens_live", folder)


@pytest.mark.slow
def test_the_follower_has_the_trainers_error_and_the_stale_server_a_higher_one(replayed):
    steps, errors = zip(*re.findall(r"step +(\d+): (\S+)", replayed[1]))
    stale, follower, trainer = map(float, errors)
    assert steps == ("0", "101", "101") and trainer < stale - 0.03
    assert follower == pytest.approx(trainer, abs=1.5e-4)


@pytest.mark.services
def test_triton_serves_a_live_model(replayed, start):
    folder, asked = replayed[0], {"users": [15, 624, -3], "films": [1, 356, 1]}

    def expected():
        mean, weights = (
            tf.train.load_variable(str(folder / "run"), n) for n in ("mean", "weights")
        )
        stored = (dict(zip(*mxrec.read_table(folder / "run", name))) for name in asked)
        user, film = (
            np.array([rows.get(key, np.zeros(16)) for key in ids])
            for rows, ids in zip(stored, asked.values())
        )
        return mean + user[:, 0] + film[:, 0] + (user[:, 1:] * film[:, 1:]) @ weights

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    tensors = [{"name": k, "datatype": "INT64", "shape": [3], "data": v} for k, v in asked.items()]

    def answers():
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and server.poll() is None:
            connection = HTTPConnection("127.0.0.1", port, timeout=60)
            try:
                connection.request(
                    "POST", "/v2/models/movielens/infer", json.dumps({"inputs": tensors})
                )
                yield json.load(connection.getresponse())["outputs"][0]["data"]
            except ConnectionRefusedError:
                pass
            finally:
                connection.close()
            time.sleep(0.1)

    command = [sys.executable, ROOT / "examples/triton/serve.py", folder / "export", folder / "run"]
    with subprocess.Popen([*command, str(port)], start_new_session=True) as server:
        try:
            before = expected()
            np.testing.assert_allclose(next(answers()), before, atol=1e-5)
            start()
            with tf.Graph().as_default(), tf.Session() as sess:
                tables = [mxrec.get_embedding_table(name, 16, 10_000) for name in asked]
                mean = tf.Variable(0.0, name="mean")
                tf.Variable(tf.zeros([15]), name="weights")
                saver = mxrec.Saver()
                saver.restore(sess, saver.latest_checkpoint(folder / "run"))
                sess.run(mean.assign_add(0.25))
                sess.run([tables[0].upsert([-3], np.ones((1, 16))), tables[0].remove([15])])
                saver.save(sess, folder / "run/model", mxrec.latest_step(folder / "run") + 1)
            after = expected()
            assert not np.allclose(after, before, atol=0.01)
            assert any(np.allclose(answer, after, atol=1e-5) for answer in answers())
        finally:
            os.killpg(server.pid, signal.SIGTERM)


@pytest.mark.slow
def test_int8_moves_the_error_of_the_demo_by_under_two_thousandths(tmp_path):
    config = changed_config("movielens", tmp_path, epochs=4, checkpoint=str(tmp_path / "ckpt"))
    run_path, errors = runpy.run_path, []

    def run_and_export(*arguments, **keywords):
        demo = run_path(*arguments, **keywords)
        test = demo["test"]
        inputs = {name: demo[name] for name in ("users", "films", "genres", "stars")}
        with tf.Session() as sess:
            demo["saver"].load(sess, tmp_path / "ckpt")
            for quantize in (None, "int8"):
                path, outputs = tmp_path / str(quantize), {"error": demo["error"]}
                mxrec.export_saved_model(sess, path, inputs, outputs, quantize=quantize)
                answer = by_session(path, {name: getattr(test, name) for name in inputs})
                errors.append(np.sqrt(answer["error"] / len(test.stars)))

    with mock.patch.object(runpy, "run_path", run_and_export):
        printed = run_example("movielens", config)
    assert errors[0] == pytest.approx(float(re.search(r"this model +(\S+)", printed)[1]), abs=1e-4)
    assert 0 < abs(errors[1] - errors[0]) < 0.002
