"""An export finds every id, whatever their pattern, and rounds rows as it was asked to."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.serving import LiveModel, index
from tests.driver import INT64_MAX, INT64_MIN, memory_of_at_most
from tests.environment import newest_only, oldest_and_newest
from tests.serving.jobs import DEFAULT, Job
from tests.serving.stock import by_session

N = np.arange(50_000)
PATTERNS = {
    "none": N[:0],
    "one": N[:1],
    "in a row": N - 25_000,
    "multiples of 2^32": N << 32,
    "multiples of 2^48": (N - 25_000) << 48,
    "a grid": N // 300 << 32 | N % 300,
    "extremes": np.concatenate([INT64_MIN + N, INT64_MAX - N]),
    "random": np.random.RandomState(0).randint(INT64_MIN, INT64_MAX, 100_000, np.int64),
}


@oldest_and_newest
@pytest.mark.parametrize("ids", PATTERNS.values(), ids=list(PATTERNS))
def test_each_id_has_a_slot_of_its_own(ids):
    directory = index.build(ids, 1)
    assert sorted(index.slots_of(ids, directory).tolist()) == list(range(len(ids)))
    assert (index.slots_of(ids[::-1] ^ 1 << 40, directory) <= len(ids)).all()
    assert np.array_equal(directory, index.build(ids[::-1], 1))
    assert directory.nbytes <= 6 * len(ids) + 40


def test_ids_that_crowd_one_bucket_get_another_salt():
    usual = index.build(N[:40], 1)
    mixed = index._mixed(N, usual[0], index._shift)
    crowd = N[index._bucket(mixed, usual[1], index._shift) == 0][:40]
    directory = index.build(crowd, 1)
    assert directory[0] != usual[0]
    assert sorted(index.slots_of(crowd, directory).tolist()) == list(range(40))
    with pytest.raises(ValueError, match="two rows for one id"):
        index.build(np.zeros(20, np.int64), 1)


@pytest.mark.parametrize("quantize", ["bfloat16", "int8"])
def test_rows_are_rounded_alike_in_exports_deltas_and_whole_saves(native_sess, tmp_path, quantize):
    job = Job(native_sess, tmp_path / "ckpt", {"item": 11})
    job.put([*range(2, 40), INT64_MIN, INT64_MAX])
    job.save(1)
    live = job.export(tmp_path / "live", updatable=True, quantize=quantize)
    job.churn()
    job.put([100], 3e38)
    job.remove([5, 6])
    job.save(2)
    job.save(3, whole=True)
    plain = job.export(tmp_path / "plain", quantize=quantize)

    rows, exact = by_session(plain, {"ids": job.asked()})["item"], job.expected()["item"]
    stored = np.isin(job.asked(), list(job.rows["item"]))
    np.testing.assert_array_equal(rows[~stored], exact[~stored])  # Padding and default_value.
    assert np.float32(DEFAULT) in rows and not np.array_equal(rows, exact)
    if quantize == "bfloat16":  # The nearest number with 8 binary digits.
        fractions, exponents = np.frexp(exact[stored].astype(float))
        np.testing.assert_array_equal(
            rows[stored], np.ldexp(np.rint(fractions * 256), exponents - 8)
        )
    else:
        assert (np.abs(rows - exact).max(axis=1) <= np.ptp(exact, axis=1) / 510 + 1e-6).all()

    (tmp_path / "ckpt/mxrec-3").rename(tmp_path / "later")
    with LiveModel(live, job.folder, None) as model:
        assert model.refresh() == 2
        np.testing.assert_array_equal(model.predict(ids=job.asked())["item"], rows)
        (tmp_path / "later").rename(tmp_path / "ckpt/mxrec-3")
        assert model.refresh() == 3
        np.testing.assert_array_equal(model.predict(ids=job.asked())["item"], rows)


@newest_only
def test_int8_takes_a_third_of_the_bytes_at_dimension_64(native_sess, tmp_path):
    job = Job(native_sess, None, {"item": 64}, 20_000)
    job.put(range(20_000))
    sizes = [
        sum(file.stat().st_size for file in job.export(tmp_path / str(q), quantize=q).rglob("*.*"))
        for q in (None, "bfloat16", "int8")
    ]
    assert sizes[1] < 0.54 * sizes[0] and sizes[2] < sizes[0] / 3


@newest_only
def test_a_plain_export_gives_the_same_numbers_in_onnx(start, tmp_path):
    import onnxruntime
    from tf2onnx import convert, tf_loader

    start()
    with tf.Graph().as_default(), tf.Session() as sess:
        job = Job(sess, None)
        job.put([*range(-50, 300, 3), INT64_MIN, INT64_MAX, *PATTERNS["random"][:100]])
        job.seen.update(PATTERNS["random"][100:200].tolist())
        bags, table = tf.reshape(job.ids[:300], [-1, 3]), job.tables["item"]
        job.outputs["bags"] = mxrec.embedding_lookup_sparse(table, bags, training=False)
        expected = sess.run(job.outputs, {job.ids: job.asked()})
        paths = {q: job.export(tmp_path / str(q), quantize=q) for q in (None, "int8")}
    for quantize, path in paths.items():
        graph, inputs, outputs, names = tf_loader.from_saved_model(
            str(path), None, None, return_tensors_to_rename=True
        )
        model, _ = convert.from_graph_def(graph, None, inputs, outputs, tensors_to_rename=names)
        session = onnxruntime.InferenceSession(model.SerializeToString())
        for key, rows in zip(expected, session.run(list(expected), {"ids": job.asked()})):
            np.testing.assert_allclose(rows, expected[key], atol=0.02 if quantize else 1e-6)


def test_rows_beyond_memory_are_refused_until_quantized(native_sess, tmp_path):
    job = Job(native_sess, None, {"item": 64})
    job.put(range(100))
    with memory_of_at_most(20_000):
        with pytest.raises(tf.errors.ResourceExhaustedError, match='"item".* 100 rows.*quantize'):
            job.export(tmp_path / "export")
        assert not list(tmp_path.iterdir())
        job.export(tmp_path / "export", quantize="int8")
    rows = by_session(tmp_path / "export", {"ids": job.asked()})
    np.testing.assert_allclose(rows["item"], job.expected()["item"], atol=0.02)


def test_extra_assets_go_along_and_wrong_options_write_nothing(native_sess, tmp_path):
    job, notes = Job(native_sess, None), tmp_path / "notes.txt"
    job.put([1])
    notes.write_text("warm up")
    for options, message in [
        ({"quantize": "int4"}, 'quantize must be one of "bfloat16", "int8"'),
        ({"updatable": "yes"}, "updatable must be true or false"),
        ({"assets_extra": [notes]}, "assets_extra must be a dict"),
        ({"assets_extra": {"../a": notes}}, "a path within assets.extra"),
        ({"assets_extra": {"a": tmp_path / "absent"}}, "an existing file"),
    ]:
        with pytest.raises(ValueError, match=message):
            job.export(tmp_path / "export", **options)
    with pytest.raises(ValueError, match="no table to update"):
        ids = {"ids": job.ids}
        mxrec.export_saved_model(native_sess, tmp_path / "export", ids, ids, updatable=True)
    assert list(tmp_path.iterdir()) == [notes]
    path = job.export(tmp_path / "export", assets_extra={"a": notes, "b/c": str(notes)})
    assert [(path / "assets.extra" / name).read_text() for name in ("a", "b/c")] == ["warm up"] * 2
    with pytest.raises(ValueError, match="not updatable; make it with updatable=True"):
        LiveModel(path, tmp_path / "ckpt")
