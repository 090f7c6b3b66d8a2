"""Rows that are stored as bfloat16 train, on average, as float32 rows do."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.runtime.native import core
from tests.environment import newest_only, oldest_and_newest
from tests.table.test_tiers import bits, new_table, train

FORMAT_2 = Path(__file__).parent / "format2"
HALF = {"storage_dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def native(start):
    start(backend="native")


def nearest(values):
    with tf.Session(graph=tf.Graph()) as sess:
        cut = sess.run(tf.bitcast(tf.constant(values, tf.float32), tf.uint16))[..., 1]
    low, high = ((np.uint32(cut) + n << 16).view(np.float32) for n in (0, 1))
    return np.where(abs(values - low) <= abs(values - high), low, high)


def row_adamw():
    return mxrec.AdamWOptimizer(0.01, bias_correction="row")


@pytest.mark.parametrize("dim", [1, 29, 64])
def test_lookups_give_the_nearest_numbers_and_the_exact_default(dim):
    values = np.random.RandomState(0).randn(6, dim).astype(np.float32)
    with new_table(dim, 8, default_value=0.1, storage_dtype=tf.bfloat16) as driver:
        driver.upsert(range(6), values)
        rows = np.vstack([nearest(values), np.full(dim, 0.1), np.zeros(dim)]).astype(np.float32)
        np.testing.assert_array_equal(driver.read(range(8), padding_id=7), rows)
        with driver.sess.graph.as_default():
            bags = tf.RaggedTensor.from_row_lengths(tf.constant([0, 6, 2, 5], tf.int64), [3, 0, 1])
            sums = mxrec.embedding_lookup_sparse(driver.table, bags, combiner="sum", training=False)
        wanted = [rows[0] + rows[6] + rows[2], rows[7], rows[5]]
        np.testing.assert_array_equal(driver.sess.run(sums), wanted)


@newest_only
@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda: mxrec.MomentumOptimizer(0.1, 0.9),
        lambda: mxrec.RowWiseAdagradOptimizer(0.1),
        lambda: mxrec.RMSPropOptimizer(0.1, centered=True),
        row_adamw,
    ],
)
def test_a_few_steps_stay_within_rounding_of_float32(make_optimizer):
    results = []
    for arguments in ({}, HALF):
        with new_table(21, 50, make_optimizer(), initializer=1.0, **arguments) as driver:
            train(driver, range(4), ids=50)
            results.append(driver.read(range(50)))
    np.testing.assert_allclose(results[1], results[0], atol=0.04)
    assert abs(np.mean(results[1] - results[0])) < 1e-3 < np.std(results[0])


@newest_only
def test_a_thousand_steps_too_small_for_the_format_add_up():
    ids = np.arange(64)
    with new_table(19, 64, mxrec.SGDOptimizer(1e-4), initializer=1.0, **HALF) as driver:
        for _ in range(1000):
            driver.step(ids, -np.ones((64, 19)))
        rows = driver.read(ids)
    assert rows.mean() == pytest.approx(1.1, abs=0.004)
    # Rounding moves each number on its own, and favours no column and no id.
    assert rows.std() < 0.035 and rows.mean(0).std() < 0.007 and rows.mean(1).std() < 0.012


@newest_only
def test_the_second_moment_of_adam_decays():
    """Each step takes a thousandth from it, which rounding to the nearest would put back."""
    ids, moved = np.arange(64), []
    for arguments in ({}, HALF):
        with new_table(16, 64, mxrec.AdamOptimizer(1.0), initializer=0.0, **arguments) as driver:
            for gradient in [100] + [0] * 700:
                driver.step(ids, np.full((64, 16), gradient))
            driver.upsert(ids, np.zeros((64, 16)))
            driver.step(ids, np.ones((64, 16)))
            moved.append(driver.read(ids).mean())
    assert moved[1] == pytest.approx(moved[0], rel=0.02)


def test_a_step_that_would_not_be_finite_is_skipped():
    with new_table(3, 4, mxrec.SGDOptimizer(1.0), initializer=1.0, **HALF) as driver:
        driver.step([1, 2, 3], [[np.nan, 0, 0], [0, 0, 3.4e38], [1, 1, 1]])
        driver.assert_holds({1: [1, 1, 1], 2: [1, 1, 1], 3: [0, 0, 0]})
        assert driver.stats("nonfinite") == {"nonfinite": 2}


@newest_only
def test_rounding_depends_on_the_seed_and_not_on_slots_threads_or_simd(start):
    ids = np.arange(9000)
    gradients = np.random.RandomState(0).randn(len(ids), 29)

    def trained(order=1, level="", **config):
        start(backend="native", **config)
        core.use_simd_level(level)
        with new_table(29, len(ids), row_adamw(), initializer=0.3, **HALF) as driver:
            driver.lookup(ids[::order])
            for _ in range(2):
                driver.step(ids, gradients)
            return driver.read(ids).tobytes()

    try:
        wanted = trained(threads=1)
        for level in core.simd_levels():
            assert trained(-1, level, threads=3) == wanted
        assert trained(seed=1) != wanted
    finally:
        core.use_simd_level("")


@oldest_and_newest
def test_checkpoints_are_half_the_size_and_resume_exactly(tmp_path):
    def saved(name, **arguments):
        with new_table(64, 400, row_adamw(), **arguments) as driver:
            saver = mxrec.EmbeddingTableSaver([driver.table])
            train(driver, range(20))
            saver.save(driver.sess, tmp_path / name, 1)
            train(driver, range(20, 25))
            future = saver.save(driver.sess, tmp_path / name, 2, incremental=True, wait=False)
            train(driver, range(25, 30))
            future.result()
            return bits(driver), sum(path.stat().st_size for path in tmp_path.glob(f"{name}/*/*"))

    wanted, size = saved("half", **HALF)
    assert size < 0.55 * saved("full")[1]
    manifests = [tmp_path / name / "mxrec-1" / "manifest.json" for name in ("half", "full")]
    assert [json.loads(path.read_text())["format"] for path in manifests] == [2, 1]
    with new_table(64, 400, row_adamw(), **HALF) as driver:
        mxrec.EmbeddingTableSaver([driver.table]).load(driver.sess, tmp_path / "half")
        train(driver, range(25, 30))
        assert bits(driver) == wanted


@newest_only
def test_float32_rows_load_rounded_and_the_next_delta_says_so(tmp_path):
    with new_table(5, 400, row_adamw()) as driver:
        train(driver, range(5))
        mxrec.EmbeddingTableSaver([driver.table]).save(driver.sess, tmp_path, 1)
    keys, values = mxrec.read_table(tmp_path, "item")
    with new_table(5, 400, row_adamw(), **HALF) as driver:
        saver = mxrec.EmbeddingTableSaver([driver.table])
        saver.load(driver.sess, tmp_path)
        np.testing.assert_array_equal(driver.read(keys), nearest(values))
        train(driver, [5])
        saver.save(driver.sess, tmp_path, 2, incremental=True)
        keys, values = mxrec.read_table(tmp_path, "item")
        np.testing.assert_array_equal(driver.read(keys), values)


def test_a_stored_checkpoint_of_format_2_loads_on_either_back_end(start, backend):
    """It has a table of ones after one step of 0.5 by `RowWiseAdagradOptimizer(1.0, 0.75)`."""
    start(backend=backend)
    with new_table(2, 8, mxrec.RowWiseAdagradOptimizer(1.0, 0.75)) as driver:
        mxrec.EmbeddingTableSaver([driver.table]).load(driver.sess, FORMAT_2)
        driver.assert_holds({-1: [0.5, 0.5], 7: [1.5, 1.5]})
        driver.step([7], [[1, 1]])
        driver.assert_holds({-1: [0.5, 0.5], 7: [1.5 - 0.5**0.5] * 2})


def test_the_device_back_end_refuses_it(start, graph):
    start(backend="device")
    with pytest.raises(ValueError, match=r'"item".*bfloat16.*backend = "native"'):
        mxrec.get_embedding_table("item", 4, 8, **HALF)
