"""A live model moves from export to export, and counts its lookups."""

import queue
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from mxrec.io import trees
from mxrec.serving import LiveModel, protocol
from tests.environment import newest_only, oldest_and_newest
from tests.serving.jobs import PADDING, Job, Ranker, damage


@newest_only
def test_it_moves_to_each_new_export_and_fails_no_request(native_sess, tmp_path, warnings_logged):
    job, run, exports = Ranker(native_sess), tmp_path / "run", tmp_path / "exports"
    with pytest.raises(ValueError, match="export_dir .*numbered"):
        LiveModel(exports, run)
    job.save(run, 1)
    job.export(exports / "9")
    job.save(run, 2)
    (exports / "99").mkdir()  # It is still being copied.
    (exports / "temp-100").mkdir()
    model, done = LiveModel(exports, run, 3600), threading.Event()

    def ask():
        count = 0
        while not done.is_set():
            assert job.is_served(model.predict, 2)
            count += 1
        return count

    with model, ThreadPoolExecutor(2) as pool:
        asking, first = [pool.submit(ask) for _ in range(2)], model._versions.current
        try:
            shutil.copytree(exports / "9", exports / "10")
            assert model.refresh() == 2 and model.export_dir == str(exports / "10")
            shutil.rmtree(exports / "10")
            assert model.refresh() == 2 and model.export_dir == str(exports / "9")
        finally:
            done.set()
        requests = sum(each.result() for each in asking)
        assert model.stats()["item"]["read_lookups"] == requests * len(job.IDS)
        with pytest.raises(RuntimeError, match="closed"):
            first.status()

        # A new export waits until it can catch up, and a bad one does not stop the old one.
        shutil.copytree(exports / "9", exports / "11")
        job.save(run, 3)
        damage(run, 3)
        with pytest.raises(ValueError, match="damaged"):
            model.refresh()
        assert model.export_dir == str(exports / "9") and job.is_served(model.predict, 2)
        damage(run, 3)
        shutil.copytree(exports / "9", exports / "12")
        (exports / "12/variables/variables.index").write_bytes(b"")
        with pytest.raises(ValueError, match="exports/12 cannot be loaded"):
            model.refresh()
        assert model.export_dir == str(exports / "9") and job.is_served(model.predict, 3)
    with LiveModel(exports, run, None) as model:
        assert model.export_dir == str(exports / "11") and "exports/12" in warnings_logged[-1]


@pytest.mark.slow
@newest_only
def test_the_thread_finds_exports_at_a_url(native_sess, tmp_path, monkeypatch):
    job, url, rounds = (
        Job(native_sess, tmp_path / "run"),
        f"memory://{tmp_path.name}",
        queue.Queue(),
    )
    job.churn()
    job.export(f"{url}/1", updatable=True)
    job.churn()
    job.save(1)
    monkeypatch.setattr(LiveModel, "_tell", lambda self, step: rounds.put(step))
    with LiveModel(url, job.folder, 0.01) as model:
        assert rounds.get(timeout=120) == 1
        path = job.export(tmp_path / "next", updatable=True)
        trees.upload(path, f"{url}/2", last=["saved_model.pb"])
        for step in (2, 3):  # The look that finds the second began after the upload.
            job.churn()
            job.save(step)
            assert rounds.get(timeout=120) == step
        assert model.export_dir == f"{url}/2"
        job.assert_served(model.predict)


@oldest_and_newest
def test_stats_count_ids_and_misses_in_each_table(native_sess, tmp_path):
    job = Job(native_sess, tmp_path / "run", {"item": 2, "user": 3})
    job.put([1, 2])
    job.save(1)
    with LiveModel(job.export(tmp_path / "export", updatable=True), job.folder, None) as model:
        model.predict(ids=[1, 1, 2, 3, PADDING])
        assert model.stats() == dict.fromkeys(job.dims, {"read_lookups": 4, "read_misses": 1})
        job.remove([1])
        job.put([3])
        job.save(2)
        model.refresh()
        model.predict(ids=[1, 1, 3])
        assert model.stats()["user"] == {"read_lookups": 7, "read_misses": 3}
        # Each signature costs a pass over the whole graph, so their number must not grow.
        ours = {name for name in model._versions.current._signatures if name.startswith("mxrec")}
        assert ours == {protocol.STATUS, protocol.UPDATE}
