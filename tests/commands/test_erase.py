"""`mxrec erase` on checkpoint folders: what is left, when it is killed, and beside a trainer."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.format import erasure
from mxrec.format.folder import Folder
from mxrec.format.offline import erasing, rewriting
from mxrec.io import locks
from mxrec.io.local import LocalFileSystem
from tests.checkpoint import jobs
from tests.checkpoint.released_jobs import session_job
from tests.commands import stored
from tests.commands.stored import BIG
from tests.commands.trained import GOING, Trainer, session
from tests.environment import ROOT, newest_only

pytestmark = newest_only


@pytest.fixture
def trainer(start, tmp_path):
    start(backend="native")
    with session() as sess:
        yield Trainer(sess, tmp_path / "ckpt").fill()


def assert_erased(folder, before, run, ids=GOING):
    assert stored.holding(folder, stored.traces(before, ids)) == []
    assert stored.everything(folder) == stored.without(before, ids)
    run("verify", folder)


@pytest.mark.parametrize(
    "backend, dtype", [("native", "float32"), ("native", "bfloat16"), ("device", "float32")]
)
def test_no_byte_stays_and_all_else_does(start, tmp_path, erase, run, small_chunks, backend, dtype):
    start(backend=backend)
    folder = tmp_path / "ckpt"
    with session() as sess:
        job = Trainer(sess, folder, storage_dtype=dtype).fill()
        before = stored.everything(folder)
        kinds = {
            name.split(".", 3)[-1] for name in stored.holding(folder, stored.traces(before, GOING))
        }
        assert {"removed_rows.ids.npy", "waiting.ids.npy", "accumulated.sums.npy"} <= kinds

        said = erase(folder, [*GOING, 12345])
        assert "erased 4 ids from steps 1, 2, 3, 5" in said and "1 of 5 ids (12345)" in said
        assert_erased(folder, before, run)
        assert mxrec.latest_step(folder) == 3 and not (folder / "mxrec-4").exists()
        for step in (1, 2, 3, 5):
            job.saver.load(sess, folder, step)
            assert job.item.keys() == before[step, "item"]["rows"].keys() - set(GOING)
    erased = stored.files(folder)
    assert "no step has the ids" in erase(folder, GOING)
    assert stored.files(folder) == erased


def test_steps_without_the_ids_are_not_touched(trainer, erase):
    before = stored.files(trainer.folder / "mxrec-2")
    assert "from step 5" in erase(trainer.folder, [BIG[31]])
    assert stored.files(trainer.folder / "mxrec-2") == before
    trainer.train(BIG[:2])
    trainer.save(4)
    assert jobs.base_step(trainer.folder, 4) == 3


def test_a_chain_over_several_numbers_of_shards(native_job, tmp_path, erase, run):
    ids, values = [*BIG[:9], -BIG[9], -7], np.random.RandomState(0).randn(11, 3)
    stored.write_step(tmp_path, 1, {"item": {"ids": ids, "values": values}}, shards=3)
    job = native_job()
    job.load(tmp_path)
    job.fill([BIG[20]])
    job.save(tmp_path, 2, incremental=True)
    before, going = stored.everything(tmp_path), [BIG[0], BIG[3], BIG[6], -BIG[9], BIG[20]]
    assert jobs.base_step(tmp_path, 2) == 1
    erase(tmp_path, going)
    assert_erased(tmp_path, before, run, going)


def with_pairs(trainer, folder):
    """Prefixes whose second is a delta, beside a step that was saved again under its delta."""
    with trainer.sess.graph.as_default():
        trainer.sess.run(tf.get_variable("weight", initializer=1.0).initializer)
        saver = mxrec.Saver(full_every=2, save_relative_paths=True)
    for step in (1, 2):
        trainer.train(BIG[step - 1 : 3])
        saver.save(trainer.sess, f"{folder}/model", step, write_meta_graph=False)
    trainer.folder = folder
    for step in (3, 4, 3):
        trainer.train(BIG[:1])
        trainer.save(step, incremental=step == 4)
    return saver


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_run_that_is_killed_at_any_write_can_be_run_again(trainer, tmp_path, erase, every):
    """The quick test takes some of the moments at which a name changes, and the slow one all."""
    with_pairs(trainer, tmp_path / "pairs")
    for folder in [tmp_path / "pairs", tmp_path / "ckpt"][: 1 + every]:
        before = stored.everything(folder)
        after, marks = stored.without(before, GOING), stored.traces(before, GOING)
        moments = stored.moments_of(lambda: erase(folder, GOING), folder, every)  # noqa: B023
        assert len(moments) > (100 if every else 15)
        final = stored.files(folder)
        for files in moments[:: 1 if every else 3]:
            stored.put_back(folder, files)
            found = stored.everything(folder)
            assert found.keys() == before.keys() and mxrec.latest_step(folder) == 3
            assert all(found[key] in (before[key], after[key]) for key in before)
            erase(folder, GOING)
            assert stored.everything(folder) == after
            left = stored.files(folder)
            assert left == final
            assert not [mark for mark in marks if mark in b"".join(left.values())]
            assert not [name for name in left if name.endswith(("pending", "erasing", "lock"))]


# It is given the number of the change of a file's name at which to die, and then the arguments.
DYING = """
import itertools, os, signal, sys
from mxrec import cli
from mxrec.format.offline import erasing

def die_in_time(event, _, changes=itertools.count(1)):
    if event in ("os.rename", "os.remove") and next(changes) == int(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

erasing.GRACE_SECS = 0
sys.addaudithook(die_in_time)
sys.exit(cli.main(sys.argv[2:]))
"""


def test_runs_that_die_by_sigkill_leave_no_lock_held_and_every_step(trainer, tmp_path, run):
    folder, ids = trainer.folder, tmp_path / "ids.txt"
    ids.write_text("\n".join(map(str, GOING)))
    before = stored.everything(folder)
    after, ends = stored.without(before, GOING), []
    arguments = ["erase", folder, "--table", "item", "--ids", ids, "--timeout-secs", "0"]
    while 0 not in ends:
        command = [sys.executable, "-B", "-c", DYING, str(3 * 2 ** len(ends)), *arguments]
        ends.append(subprocess.run(command, cwd=ROOT, timeout=300).returncode)
        assert ends[-1] in (0, -signal.SIGKILL)
        found = stored.everything(folder)
        assert all(found[key] in (before[key], after[key]) for key in before)
        run("verify", folder)
    assert len(ends) > 3
    assert_erased(folder, before, run)


def test_a_full_disk_leaves_the_folder_as_it_was(trainer, erase, monkeypatch):
    shutil.rmtree(trainer.folder / "mxrec-4")
    before, remaining, calls = stored.files(trainer.folder), rewriting._remaining, []

    def fail_later(*arguments):
        calls.append(None)
        if len(calls) == 3:
            raise OSError(28, "No space left on device")
        return remaining(*arguments)

    monkeypatch.setattr(rewriting, "_remaining", fail_later)
    assert "No space" in erase(trainer.folder, GOING, status=1)
    assert stored.files(trainer.folder) == before


def test_a_saver_goes_on_with_its_prefixes_and_prunes_them(trainer, tmp_path, erase, run):
    folder = tmp_path / "pairs"
    saver = with_pairs(trainer, folder)
    before = stored.everything(folder)
    erase(folder / "model-2", GOING)
    assert_erased(folder, before, run)
    saver.restore(trainer.sess, f"{folder}/model-2")
    assert trainer.item.keys() == before[2, "item"]["rows"].keys() - set(GOING)
    for step in range(5, 11):
        trainer.train(BIG[4:6])
        saver.save(trainer.sess, f"{folder}/model", step, write_meta_graph=False)
    assert not (folder / "mxrec-1").exists() and not (folder / "mxrec-2").exists()
    run("verify", folder)


@pytest.mark.parametrize("is_removed", [True, False])
def test_a_trainer_that_goes_on_with_deltas_stores_what_it_has(trainer, erase, run, is_removed):
    if is_removed:
        trainer.item.remove(GOING)
    erase(trainer.folder, GOING)
    for step, base in ((6, None), (7, 6)):
        trainer.train(BIG[5:9])
        trainer.save(step)
        assert jobs.base_step(trainer.folder, step) == base
        rows = {key: row.tobytes() for key, row in trainer.item.contents().items()}
        assert jobs.bits_of(*mxrec.read_table(trainer.folder, "item")) == rows
    assert bool(stored.holding(trainer.folder, stored.traces({}, GOING))) != is_removed
    run("verify", trainer.folder)


@contextlib.contextmanager
def after_first_write(monkeypatch, work):
    """Calls `work` once the files of an erase's first new save are written."""
    write, waiting = rewriting.Rewriter.write, [work]

    def write_and_work(*arguments):
        written = write(*arguments)
        while waiting:
            waiting.pop()()
        return written

    with monkeypatch.context() as patch:
        patch.setattr(rewriting.Rewriter, "write", write_and_work)
        yield
    assert not waiting


def test_saves_neither_wait_for_an_erase_nor_disturb_it(trainer, erase, run, monkeypatch):
    trainer.item.remove(GOING)
    trainer.saver = mxrec.EmbeddingTableSaver(trainer.tables, max_to_keep=1)

    def save_deltas():
        for step in (6, 7):
            trainer.train(BIG[5:9])
            trainer.save(step)

    with after_first_write(monkeypatch, save_deltas):
        assert "steps 1, 2, 3, 5, 6, 7" in erase(trainer.folder, GOING)
    assert jobs.base_step(trainer.folder, 7) == 6
    assert stored.holding(trainer.folder, stored.traces({}, GOING)) == []
    assert set(mxrec.read_table(trainer.folder, "item")[0].tolist()) == trainer.item.keys()
    run("verify", trainer.folder)
    trainer.save(8)
    assert jobs.names_in(trainer.folder)[0] == "mxrec-8"


def test_a_save_in_the_background_does_not_rest_on_a_step_that_is_going(
    trainer, erase, monkeypatch
):
    trainer.item.remove(GOING)
    futures, locked = [], erasing.Erasing._locked

    @contextlib.contextmanager
    def lock_and_save(self):
        with locked(self):
            if erasure.is_replacing(Folder(trainer.folder)) and not futures:
                futures.append(trainer.save(6, wait=False))
            yield

    monkeypatch.setattr(erasing.Erasing, "_locked", lock_and_save)
    erase(trainer.folder, GOING)
    futures[0].result(timeout=200)
    assert set(mxrec.read_table(trainer.folder, "item", 6)[0].tolist()) == trainer.item.keys()


def test_a_reader_starts_again_if_a_base_is_replaced_between_two_looks(trainer, erase, monkeypatch):
    """It finds no second manifest of the base yet, and then the new save in the base's step."""
    commit, exists, read = erasing.Erasing._commit, LocalFileSystem.exists, []

    def commit_and_read(self, change, *arguments):
        commit(self, change, *arguments)
        if not read:
            unseen = [Folder(trainer.folder).kept_path(change.old.save)]

            def exists_later(fs, path):
                return not unseen.pop() if path in unseen else exists(fs, path)

            monkeypatch.setattr(LocalFileSystem, "exists", exists_later)
            read.extend(mxrec.read_table(trainer.folder, "item")[0].tolist())
            assert not unseen

    monkeypatch.setattr(erasing.Erasing, "_commit", commit_and_read)
    erase(trainer.folder, GOING)
    assert set(read) == trainer.item.keys()


@pytest.mark.slow
def test_erases_beside_a_thread_that_trains_and_one_that_reads(trainer, erase, run):
    trainer.item.remove(BIG[30:])
    trainer.saver = mxrec.EmbeddingTableSaver(trainer.tables, max_to_keep=3)
    stop, faults = threading.Event(), []

    def repeat(work):
        try:
            for step in range(6, 10**6):
                if stop.wait(0.01):
                    return
                work(step)
        except Exception as error:
            faults.append(error)

    def train(step):
        trainer.train(BIG[12:15])
        trainer.save(step)

    def read(_):
        assert set(BIG[12:15]) <= set(mxrec.read_table(trainer.folder, "item")[0].tolist())

    threads = [threading.Thread(target=repeat, args=(work,)) for work in (train, read)]
    remove = trainer.item.remove
    for thread in threads:
        thread.start()
    try:
        for key in BIG[3:7]:
            remove([key])
            erase(trainer.folder, [key])
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert faults == []
    assert stored.holding(trainer.folder, stored.traces({}, BIG[3:7])) == []
    run("verify", trainer.folder)


def test_a_job_that_keeps_saving_the_ids_is_an_error(trainer, erase, monkeypatch):
    steps, sweep = iter(range(6, 100)), erasing.Erasing._remove_leftovers

    def sweep_and_save(self):
        sweep(self)
        trainer.save(next(steps))

    monkeypatch.setattr(erasing.Erasing, "_remove_leftovers", sweep_and_save)
    assert "call remove on its table" in erase(trainer.folder, GOING, status=1)
    trainer.item.remove(GOING)
    erase(trainer.folder, GOING)
    assert stored.holding(trainer.folder, stored.traces({}, GOING)) == []


@pytest.mark.parametrize(
    "fixture, key",
    [
        ("checkpoint/format1", -(2**63)),
        ("serving/released/ckpt", 9),
        *((f"checkpoint/released/{kind}", 0) for kind in ("saver", "hook", "keras")),
    ],
)
def test_the_folders_of_releases(start, tmp_path, erase, run, fixture, key):
    folder = shutil.copytree(ROOT / "tests" / fixture, tmp_path / "ckpt")
    before, latest = stored.everything(folder), mxrec.latest_step(folder)
    formats = {save[0]: each["format"] for save, each in stored.manifests(folder).items()}
    assert "erased 1 id" in erase(folder, [key])
    assert stored.everything(folder) == stored.without(before, [key]) != before
    assert mxrec.latest_step(folder) == latest
    assert {save[0]: each["format"] for save, each in stored.manifests(folder).items()} == formats
    run("verify", folder)
    if fixture.endswith(("saver", "hook")):
        start()
        steps, state = session_job(2, str(folder), fixture.rpartition("/")[2])
        assert steps == [] and state[0] == 0.5 and np.allclose(state[1:], session_job(2)[1][1:])


def test_what_cannot_be_made_sure_of_is_an_error_whose_advice_works(trainer, tmp_path, erase, run):
    folder = trainer.folder
    assert 'which has "item", "user"' in erase(folder, GOING, table="users", status=1)
    assert "no complete checkpoint" in erase(tmp_path / "none", GOING, status=1)
    assert "pass the folder above" in erase(folder / "mxrec-1", GOING, status=1)
    assert "a SavedModel" in erase(folder, GOING, "--export", tmp_path / "none", status=1)
    for name, holder in (("mxrec.lock", "a save"), (erasure.MARK, "another erase")):
        with locks.exclusive(str(folder / name), 0):
            assert f"{holder} has held" in erase(folder, GOING, "--timeout-secs", 0, status=1)

    (folder / "mxrec-1").rename(tmp_path / "elsewhere")
    (folder / "mxrec-1").symlink_to(tmp_path / "elsewhere")
    assert "put a copy in its place" in erase(folder, GOING, status=1)
    (folder / "mxrec-1").unlink()
    shutil.copytree(tmp_path / "elsewhere", folder / "mxrec-1")

    for path in (jobs.array_path(folder, 5, "rows.values"), jobs.manifest_path(folder, 5)):
        path.write_bytes(path.read_bytes()[:-2] + b"??")
        assert f"delete {folder / 'mxrec-5'}" in erase(folder, GOING, status=1)
    shutil.rmtree(folder / "mxrec-5")
    erase(folder, GOING)
    assert stored.holding(folder, stored.traces({}, GOING)) == []


def test_what_is_not_searched_is_named(trainer, erase, run):
    folder = trainer.folder
    shutil.copytree(folder / "mxrec-1", folder / "best" / "mxrec-1")
    (folder / "model.keras").write_bytes(b"")
    stored.write_step(folder, 0, {"old_item": {"ids": GOING, "values": np.ones((4, 1))}})
    said = erase(folder, GOING)
    assert all(text in said for text in (f"{folder}/best\n", "model.keras", "table is in step 0"))
    erase(folder, GOING, "--table", "old_item")
    erase(folder / "best", GOING)
    assert stored.holding(folder, stored.traces({}, GOING)) == []
    (folder / erasure.MARK).write_text("")
    assert "run it again" in run("inspect", folder)
    assert json.loads(run("inspect", folder, "--json"))["steps"]
