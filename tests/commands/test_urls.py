"""The commands on an object store, which has no locks."""

import json
import shutil
import threading
import time

import pytest

import mxrec
from mxrec.format import erasure, writing
from mxrec.format.offline import erasing
from mxrec.io import client, trees
from tests.commands import stored
from tests.commands.stored import BIG
from tests.commands.test_erase import after_first_write, with_pairs
from tests.commands.test_erase_exports import assert_serves_all_but, served
from tests.commands.trained import GOING, Trainer, session
from tests.serving.jobs import Job


@pytest.fixture
def trainer(start, tmp_path, bucket):
    """Its folder is at a URL, with the files of a killed save."""
    start(backend="native")
    with session() as sess:
        made = Trainer(sess, tmp_path / "ckpt").fill()
        trees.upload(made.folder, f"{bucket}/run")
        made.folder = f"{bucket}/run"
        yield made


@pytest.fixture
def copy_of(tmp_path):
    def download(url):
        shutil.rmtree(tmp_path / "copy", ignore_errors=True)
        trees.download(url, tmp_path / "copy")
        return tmp_path / "copy"

    return download


def test_each_command_gives_what_it_gives_on_a_disk(trainer, bucket, tmp_path, run, erase, copy_of):
    url, local = trainer.folder, tmp_path / "ckpt"
    options = "--table", "item", "--top", 3, "--id", *GOING, "--json"
    assert run("inspect", url, *options) == run("inspect", local, *options)
    client.write(f"{bucket}/sample.csv", b"item\n1\n1\n2\n")
    assert json.loads(run("plan", f"{bucket}/sample.csv", "--json"))["tables"][0]["distinct"] == 2

    assert "pass --force" in erase(url, GOING, "--timeout-secs", 0, status=1)
    erase(url, GOING, "--force")
    erase(local, GOING)
    assert stored.files(copy_of(url)) == stored.files(local)

    saver = with_pairs(trainer, f"{bucket}/pairs")
    before = stored.everything(copy_of(f"{bucket}/pairs"))
    erase(f"{bucket}/pairs", GOING)
    assert stored.everything(copy_of(f"{bucket}/pairs")) == stored.without(before, GOING)
    assert stored.holding(tmp_path / "copy", stored.traces(before, GOING)) == []
    run("convert", f"{bucket}/pairs/model-2", f"{bucket}/small", "--table", "item", "--keep-top", 2)
    saver.restore(trainer.sess, mxrec.Saver.latest_checkpoint(f"{bucket}/small"))
    assert trainer.item.size() == 2


def test_a_save_that_spans_the_replacement_is_waited_for(trainer, erase, run, copy_of, monkeypatch):
    """Its delta rests on a step that is replaced while it is written."""
    trainer.item.remove(GOING)
    trainer.saver = mxrec.EmbeddingTableSaver(trainer.tables, max_to_keep=1)
    trainer.save(6)  # It also clears the killed save away.
    publish, commit, outwait = writing.publish, erasing.Erasing._commit, erasing.Patience.outwait
    written, awaited = threading.Event(), threading.Event()
    saving = threading.Thread(target=trainer.save, args=(8,))

    def publish_late(*arguments):
        if threading.current_thread() is saving:
            written.set()
            awaited.wait(200)
        publish(*arguments)

    def save_and_commit(*arguments):
        if not written.is_set():
            saving.start()
            written.wait(200)
        commit(*arguments)

    monkeypatch.setattr(writing, "publish", publish_late)
    monkeypatch.setattr(erasing.Erasing, "_commit", save_and_commit)
    monkeypatch.setattr(erasing.Patience, "outwait", lambda *a: awaited.set() or outwait(*a))
    with after_first_write(monkeypatch, lambda: (trainer.train(BIG[5:9]), trainer.save(7))):
        assert "6, 7, 8" in erase(trainer.folder, GOING)
    saving.join()
    assert stored.holding(copy_of(trainer.folder), stored.traces({}, GOING)) == []
    assert set(mxrec.read_table(trainer.folder, "item")[0].tolist()) == trainer.item.keys()
    run("verify", trainer.folder)


def test_runs_that_are_killed_get_there_in_the_end(
    native_sess, bucket, erase, copy_of, monkeypatch
):
    """Each run gets one change of a manifest further, and is killed before the next."""

    class Killed(BaseException):
        pass

    url, left = f"{bucket}/run", [0]
    job = Job(native_sess, url)
    for step in (1, 2):
        job.put(BIG[step - 1 : 3])
        job.save(step)
    before = stored.everything(copy_of(url))
    after = stored.without(before, GOING)

    def dying(request):
        def call(*arguments):
            left[0] -= any(str(each).endswith(".json") for each in arguments)
            if left[0] < 0:
                raise Killed
            return request(*arguments)

        return call

    for name in ("write", "copy", "remove", "upload"):
        monkeypatch.setattr(client, name, dying(getattr(client, name)))
    for kills in range(30):
        left[0] = min(kills, 1)
        try:
            erase(url, GOING)
            break
        except Killed:
            found = stored.everything(copy_of(url))
            assert all(found[key] in (before[key], after[key]) for key in before)
    assert 5 < kills < 29
    assert stored.everything(copy_of(url)) == after
    assert stored.holding(copy_of(url), stored.traces(before, GOING)) == []
    assert client.info(f"{url}/{erasure.MARK}") is None


def test_the_mark_of_a_killed_run_stops_max_to_keep_for_an_hour(trainer):
    trainer.saver = mxrec.EmbeddingTableSaver(trainer.tables, max_to_keep=1)
    for step, age, kept in ((6, 3000, True), (7, 3700, False)):
        client.write(f"{trainer.folder}/{erasure.MARK}", b"0 %d copying" % (time.time() - age))
        trainer.save(step, incremental=False)
        assert bool(client.files_under(trainer.folder, "mxrec-1/")) == kept


def test_an_erase_gives_way_to_a_later_one(native_sess, bucket, erase, monkeypatch):
    job = Job(native_sess, f"{bucket}/run")
    job.put(BIG[:3])
    job.save(1)
    with after_first_write(monkeypatch, lambda: erase(job.folder, BIG[1:2])):
        assert "another erase has begun" in erase(job.folder, BIG[:1], status=1)
    erase(job.folder, BIG[:1])
    assert mxrec.read_table(job.folder, "item")[0].tolist() == BIG[2:3]


def test_exports(native_sess, bucket, erase, copy_of):
    job = Job(native_sess, f"{bucket}/run", {"item": 5})
    job.put(BIG[:20])
    job.save(1)
    job.export(f"{bucket}/run/export/1")
    job.export(f"{bucket}/live/1", updatable=True)
    client.write(f"{bucket}/live/.mxrec-export-{'0' * 16}-1-{'0' * 16}/x", str(BIG[0]).encode())
    marks = stored.traces(stored.everything(copy_of(job.folder)), BIG[:2])
    before = served(copy_of(f"{bucket}/live/1"), BIG)
    with mxrec.serving.LiveModel(f"{bucket}/live/1", job.folder, poll_secs=None) as model:
        erase(job.folder, BIG[:2], "--export", f"{bucket}/live", "--force")
        model.refresh()
        assert_serves_all_but([0, 1], before, model.predict(ids=BIG))
    assert stored.holding(copy_of(bucket), marks) == []
    for export in ("run/export/1", "live/1"):
        assert_serves_all_but([0, 1], before, served(copy_of(f"{bucket}/{export}"), BIG))
