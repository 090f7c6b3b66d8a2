"""`mxrec push` brings servers of TensorFlow Serving's predict API to the newest step."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from mxrec import cli
from tests.environment import IS_NEWEST, newest_only
from tests.serving.jobs import Job, Ranker, damage

if IS_NEWEST:
    from tests.serving.tf_serving import LABEL, VERSION, Server

pytestmark = newest_only


def push(job, *urls):
    return cli.main(["push", str(job.folder), *urls, "--once"])


def test_rest_and_grpc_servers_take_tables_beyond_their_limits(native_sess, tmp_path, capsys):
    job = Job(native_sess, tmp_path / "ckpt", {"item": 512})
    job.put(range(10))
    path = job.export(tmp_path / "export", updatable=True)
    with Server(path) as plain, Server(path, batching=True) as batching:
        for step, urls in enumerate(
            [
                (plain.rest_url, batching.grpc_url),
                (f"{plain.grpc_url}/versions/{VERSION}", f"{batching.rest_url}/labels/{LABEL}"),
                (
                    f"{plain.rest_url}/versions/{VERSION}:predict",
                    f"{batching.grpc_url}/labels/{LABEL}",
                ),
            ]
        ):
            job.put(range(2200 if step == 0 else 300))  # Over 4 MB, and then many requests.
            job.churn()
            job.save(step)
            assert push(job, *urls) == 0
            printed = sorted(capsys.readouterr().out.splitlines())
            assert printed == sorted(f"{url} serves step {step}" for url in urls)
            job.assert_served(plain.predict)
            job.assert_served(batching.predict)


def test_each_failure_is_named_and_holds_up_no_other_server(native_sess, tmp_path, capsys):
    job = Job(native_sess, tmp_path / "ckpt")
    job.churn()
    with Server(job.export(tmp_path / "plain")) as server:
        urls = server.rest_url, server.grpc_url
        assert push(job, *urls) == 1
        assert capsys.readouterr().err.count("export the model with updatable=True") == 2
        server.load(job.export(tmp_path / "export", updatable=True))
        assert push(job, urls[0]) == 1 and "no complete checkpoint" in capsys.readouterr().err

        job.churn()
        job.save(1)
        assert push(job, f"{urls[0]}2", f"{urls[1]}/versions/8", urls[1]) == 1
        assert capsys.readouterr().err.count("Servable not found") == 2
        job.assert_served(server.predict)

        job.churn()
        job.save(2)
        damage(job.folder, 2)
        assert push(job, urls[0]) == 1 and "is damaged" in capsys.readouterr().err
        job.assert_served(server.predict, 1)
    assert push(job, *urls) == 1 and capsys.readouterr().err.count("cannot be reached") == 2
    address = urls[0].split("/")[2]
    for url in [address, f"http://{address}", f"ftp://{address}/a", f"{urls[0]}?a", f"{urls[1]}/a"]:
        assert push(job, url) == 1 and "URL must be http://HOST" in capsys.readouterr().err
    assert push(job, urls[0].replace("//", "//me:secret@")) == 1
    assert "secret" not in capsys.readouterr().err


@contextlib.contextmanager
def pusher(job, url, folder):
    """The command in a process that cannot import TensorFlow."""
    (folder / "tensorflow.py").write_text("raise ModuleNotFoundError('No TensorFlow here')")
    command = [sys.executable, "-m", "mxrec", "push", str(job.folder), url, "--poll-secs", "0.02"]
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_dense_weights_are_pushed_without_tensorflow(native_sess, tmp_path):
    job = Ranker(native_sess, 70_001)  # They take three requests.
    job.folder = tmp_path / "run"
    job.save(job.folder, 1)
    with Server(job.export(tmp_path / "export")) as server:
        job.save(job.folder, 2)
        assert push(job, server.grpc_url, "--no-dense") == 0
        assert not job.is_served(server.predict, 2)
        assert push(job, server.grpc_url) == 0 and job.is_served(server.predict, 2)
        job.save(job.folder, 3)
        with pusher(job, server.rest_url, tmp_path) as process:
            assert process.stdout.readline().endswith("serves step 3\n")
        assert job.is_served(server.predict, 3)


@pytest.mark.parametrize("kind", ["rest_url", "grpc_url"])
def test_a_killed_pusher_and_a_restarted_server_lose_nothing(native_sess, tmp_path, kind):
    job = Job(native_sess, tmp_path / "ckpt", {"item": 128})
    job.put(range(300))
    job.save(1)
    path, requests = job.export(tmp_path / "export", updatable=True), []

    def at_the_third_write(act):
        def before(request):
            if request.model_spec.signature_name.startswith("mxrec_update"):
                requests.append(request)
                if len(requests) == 3:
                    act()

        requests.clear()
        return before

    with Server(path) as server:
        url = getattr(server, kind)
        with pusher(job, url, tmp_path) as process:
            assert process.stdout.readline().endswith("serves step 1\n")
            server.before = at_the_third_write(process.kill)
            job.put(range(100, 400))
            job.save(2)
            assert process.wait(60) == -signal.SIGKILL
        job.churn()
        job.save(3)
        with pusher(job, url, tmp_path) as process:
            assert process.stdout.readline().endswith("serves step 3\n")
            job.assert_served(server.predict)
            server.before = at_the_third_write(lambda: server.load(path))
            job.put(range(200, 500))
            job.save(4)
            assert process.stdout.readline().endswith("serves step 4\n")
            job.assert_served(server.predict)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
