"""`mxrec convert`."""

import shutil

import numpy as np
import pytest

import mxrec
from tests.checkpoint.released_jobs import session_job
from tests.commands import stored
from tests.commands.stored import BIG
from tests.commands.trained import DIM, Trainer, session
from tests.driver import Driver, assert_close
from tests.environment import ROOT, newest_only, oldest_and_newest

pytestmark = oldest_and_newest


def rows_of(folder, name="item"):
    ids, values = mxrec.read_table(folder, name)
    return values[np.argsort(ids)]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_rows_that_stay_keep_all_they_had(start, tmp_path, run, small_chunks, dtype):
    start(backend="native")
    source, target = tmp_path / "ckpt", tmp_path / "small"
    with session() as sess:
        Trainer(sess, source, storage_dtype=dtype).fill()
    before = stored.everything(source)
    item = before[2, "item"]
    ranked = sorted(
        item["rows"], key=lambda k: (-item["rows"][k]["counts"], -item["rows"][k]["ticks"], k)
    )
    said = run("convert", source, target, "--step", 2, "--table", "item", "--keep-top", 2)
    assert f"2 of {len(ranked)} rows" in said
    for group in ("rows", "accumulated"):
        item[group] = {key: entry for key, entry in item[group].items() if key in ranked[:2]}
    assert stored.everything(target) == {key: held for key, held in before.items() if key[0] == 2}
    with session() as sess:
        small = Driver(sess, DIM, 2, mxrec.AdamOptimizer(0.1), storage_dtype=dtype)
        assert mxrec.EmbeddingTableSaver([small.table]).load(sess, target) == 2
        assert small.keys() == set(ranked[:2])


def test_counts_choose_over_all_shards(tmp_path, run, small_chunks):
    random = np.random.RandomState(0)
    ids, counts = random.permutation(200) - 50, random.randint(0, 9, 200)
    table = {"ids": ids, "values": random.randn(200, 2), "counts": counts}
    stored.write_step(tmp_path / "ckpt", 4, {"item": table, "user": table}, shards=3)
    ranked, before = ids[np.lexsort([ids, -counts])], stored.everything(tmp_path / "ckpt")
    for number, (options, count) in enumerate(
        [
            (["--keep-top", 31], 31),
            (["--min-count", 7], (counts >= 7).sum()),
            (["--min-count", 3, "--keep-top", 5], 5),
            (["--min-count", 8, "--keep-top", 150], (counts == 8).sum()),
            ([], 200),
        ]
    ):
        said = run("convert", tmp_path / "ckpt", tmp_path / str(number), *options)
        going = set(ranked[count:].tolist())
        expected = stored.without(stored.without(before, going), going, "user")
        assert stored.everything(tmp_path / str(number)) == expected
        needed = 3 * np.bincount(ranked[:count] % 3).max()
        assert (f"a size of {needed} on 3 ranks" in said) == (count < min(needed, 200))


def test_narrower_rows_are_the_principal_components(tmp_path, run, small_chunks):
    random, source = np.random.RandomState(0), tmp_path / "ckpt"
    flat = random.randn(3, 8)
    tables = {
        name: {"ids": np.arange(60), "values": np.float32(values)}
        for name, values in [
            ("item", (random.randn(60, 3) + 1) @ flat),
            ("user", random.randn(60, 3) * [0.1, 1, 5] @ flat),
            ("other", random.randn(60, 8) * np.arange(1, 9) + 2),
        ]
    }
    stored.write_step(source, 1, tables, shards=2)
    said = run("convert", source, tmp_path / "one", "--table", "other", "--dim", 3)
    left, sizes, _ = np.linalg.svd(tables["other"]["values"], full_matrices=False)
    assert_close(np.abs(rows_of(tmp_path / "one", "other")), np.abs(left * sizes)[:, :3])
    assert f"keeps {(sizes[:3] ** 2).sum() / (sizes**2).sum():.1%}" in said

    run("convert", source, tmp_path / "two", "--table", "item", "--table", "user", "--dim", 3)
    item, user = (rows_of(tmp_path / "two", name) for name in ("item", "user"))
    scores = tables["item"]["values"] @ tables["user"]["values"].T
    np.testing.assert_allclose(item @ user.T, scores, atol=1e-3)


@newest_only
def test_wider_rows_keep_their_columns_and_train_on(runtime, tmp_path, run):
    with session() as sess:
        Trainer(sess, tmp_path / "ckpt").fill()
    run("convert", tmp_path / "ckpt", tmp_path / "wide", "--table", "item", "--dim", DIM + 3)
    old, new = rows_of(tmp_path / "ckpt"), rows_of(tmp_path / "wide")
    np.testing.assert_array_equal(new[:, :DIM], old)
    assert 0.005 < new[:, DIM:].std() / np.sqrt(np.mean(old**2)) < 0.02
    with session() as sess:
        wide = Driver(sess, DIM + 3, 64, mxrec.AdamOptimizer(0.1), min_used_times=2)
        mxrec.EmbeddingTableSaver([wide.table]).load(sess, tmp_path / "wide")
        first = wide.step([BIG[0], BIG[30]], np.ones((2, DIM + 3)))
        # Adam starts anew, and the candidate has kept its count.
        assert_close(wide.read([BIG[0], BIG[30]]), first - 0.1)


@newest_only
@pytest.mark.parametrize("kind, prefix", [("saver", ""), ("saver", "model-2"), ("hook", "")])
def test_a_job_resumes_from_the_new_folder(start, tmp_path, run, kind, prefix):
    start()
    source = ROOT / "tests/checkpoint/released" / kind / prefix
    assert "with the dense weights" in run("convert", source, tmp_path / "new", "--keep-top", 3)
    steps, state = session_job(3, str(tmp_path / "new"), kind)
    assert steps == [3]
    assert_close(state, session_job(3)[1])


def test_dense_weights_that_are_stored_as_a_table_stay_whole(tmp_path, run):
    source = ROOT / "tests/checkpoint/released/keras"
    run("convert", source, tmp_path, "--keep-top", 1, "--dim", 2)
    assert rows_of(tmp_path).shape == (1, 2)
    np.testing.assert_array_equal(rows_of(tmp_path, "keras.dense"), rows_of(source, "keras.dense"))


def test_mistakes_leave_nothing(tmp_path, run, erase):
    source, target = tmp_path / "ckpt", tmp_path / "a" / "b"
    stored.write_step(source, 1, {"item": {"ids": [5, 6], "values": [[1, 2], [3, np.inf]]}})
    assert "pass a new folder" in run("convert", source, source, status=1)
    for options, message in [
        (["--table", "user"], 'which has "item"'),
        (["--keep-top", 0], "--keep-top must be"),
        (["--dim", 513], "--dim must be"),
        (["--min-count", 1], "lower --min-count"),
        (["--dim", 1], "the id 6 holds NaN or infinity"),
    ]:
        assert message in run("convert", source, target, *options, status=1)
    damaged = shutil.copytree(source, tmp_path / "damaged")
    (path,) = damaged.glob("*/*.ticks.npy")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert f"{path} is damaged" in run("convert", damaged, target, status=1)
    assert not target.parent.exists()
    erase(source, [6])
    run("convert", source, target, "--dim", 1)
    assert_close(rows_of(target), [[5**0.5]])
