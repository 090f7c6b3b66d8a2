"""An exported `top_k` is stock ops, gives what NumPy gives, and follows the trainer's rows."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.serving import scan
from tests.driver import Driver, assert_close
from tests.environment import IS_NEWEST, newest_only
from tests.retrieval.cases import assert_same, best, small_numbers, wild_ids
from tests.serving.stock import by_session

DIM = 5
QUERIES = np.float32(np.vstack([small_numbers(1, 6, DIM), np.zeros((1, DIM))]))


def export(driver, path, **options):
    inputs = {
        "queries": tf.placeholder(tf.float32, [None, DIM]),
        "k": tf.placeholder(tf.int32, []),
        "exclude": tf.placeholder(tf.int64, [None, None]),
    }
    scores, ids = mxrec.top_k(driver.table, *inputs.values())
    outputs = {"scores": scores, "ids": ids, "rows": mxrec.embedding_lookup(driver.table, ids)}
    mxrec.export_saved_model(driver.sess, path, inputs, outputs, **options)
    graph = (path / "saved_model.pb").read_bytes()
    assert b"Mxrec" not in graph
    assert b"TensorListPushBack" not in graph  # A loop would keep each block's scores with it.
    return path


def check(predict, rows, ks=(1, 10, 300)):
    """Excludes each query's two best rows, or none."""
    for k in ks:
        for queries in (QUERIES, QUERIES[:1], QUERIES[:0]):
            exclude = best(rows, queries, 2)[1][:, : k % 4]
            given = predict(queries=queries, k=np.int32(k), exclude=exclude)
            assert_same([given["scores"], given["ids"]], best(rows, queries, k, exclude))


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    monkeypatch.setattr(scan, "_BLOCK_FLOATS", 3000)
    monkeypatch.setattr(scan, "_FIRST_SCORES", 1)


def test_a_frozen_export_finds_the_best_rows(native_sess, tmp_path):
    driver, ids = Driver(native_sess, DIM, 5000), wild_ids(4321)
    rows = dict(zip(ids, small_numbers(2, len(ids), DIM)))
    driver.upsert(ids, list(rows.values()))
    driver.upsert([77], [[np.nan] * DIM])
    path = export(driver, tmp_path / "export")
    with tf.Graph().as_default(), tf.Session() as sess:
        signature = tf.saved_model.load(sess, ["serve"], str(path)).signature_def["serving_default"]
        outputs = {key: info.name for key, info in signature.outputs.items()}

        def predict(**feeds):
            return sess.run(outputs, {signature.inputs[key].name: feeds[key] for key in feeds})

        check(predict, rows, (1, 10, 300, 5000))


def test_an_updatable_export_follows_new_changed_and_removed_rows(native_sess, tmp_path):
    driver, ids, rows = Driver(native_sess, DIM, 9000), wild_ids(6000), {}
    saver, steps = mxrec.EmbeddingTableSaver([driver.table]), iter(range(99))

    def save(written, gone=(), incremental=True):
        step = next(steps)
        values = small_numbers(step, len(written), DIM) + step % 2
        driver.upsert(written, values)
        driver.remove(gone)
        rows.update(zip(written, values))
        for key in gone:
            rows.pop(key, None)
        saver.save(native_sess, tmp_path / "run", step, incremental=incremental)

    save([])
    path = export(driver, tmp_path / "export", updatable=True)
    with mxrec.serving.LiveModel(path, tmp_path / "run", None) as model:
        check(model.predict, rows, [3])
        for change in [
            lambda: save(ids[:5]),
            lambda: save(ids[:4000], incremental=False),
            lambda: save(ids[3800:4300], best(rows, QUERIES, 4)[1].ravel()),
            lambda: save(best(rows, QUERIES, 3)[1][0], ids[4200:4400]),
            lambda: save(ids[5000:], ids[:1000], incremental=False),
        ]:
            change()
            model.refresh()
            check(model.predict, rows, (1, 10, 300) if IS_NEWEST else [10])


@newest_only
@pytest.mark.parametrize("quantize, updatable", [("int8", True), ("bfloat16", False)])
def test_it_scores_the_rows_that_its_lookups_read(quantize, updatable, native_sess, tmp_path):
    rows = np.random.RandomState(0).randn(700, DIM)
    driver = Driver.holding(native_sess, rows, max_norm=2.0, default_value=0.123)
    path = export(driver, tmp_path / "export", quantize=quantize, updatable=updatable)
    given = by_session(path, {"queries": QUERIES[:1], "k": 700, "exclude": [[]]})
    assert sorted(given["ids"][0]) == list(range(700)) and (np.diff(given["scores"]) <= 0).all()
    assert_close(given["scores"], given["rows"] @ QUERIES[0])
    np.testing.assert_allclose(given["rows"][0], driver.read(given["ids"][0]), atol=0.02)
