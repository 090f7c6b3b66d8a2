"""The forms that an optimizer's numbers take, and the values they may have."""

import numpy as np
import pytest
import tensorflow
import tensorflow.compat.v1 as tf

import mxrec
from tests import model
from tests.driver import Driver, apply_to, assert_close, eighths, run_fails

NAN, INF = float("nan"), float("inf")
NO_NUMBERS = ["0.1", None, True, [0.1, 0.2], NAN, INF]
BAD = [
    ("AdamW", "learning_rate", [-0.1, 10.5]),
    ("AdamW", "weight_decay", [-0.1, 10.5]),
    ("AdamW", "beta_1", [-0.1, 1.0]),
    ("AdamW", "beta_2", [-0.1, 1.0]),
    ("AdamW", "epsilon", [0.0, 1.0]),
    ("AdamW", "bias_correction", ["local"]),
    ("SGD", "learning_rate", [-1.0]),
    ("Momentum", "momentum", [-1.0]),
    ("Adagrad", "initial_accumulator_value", [0.0, -1.0]),
    ("RowWiseAdagrad", "initial_accumulator_value", [-1.0]),
    ("Adam", "beta2", [1.0]),
    ("Ftrl", "learning_rate_power", [0.5]),
    ("Ftrl", "initial_accumulator_value", [-1.0]),
    ("Ftrl", "l1_regularization_strength", [-1.0]),
    ("Ftrl", "l2_regularization_strength", [-1.0]),
    ("Ftrl", "l2_shrinkage_regularization_strength", [-1.0]),
]


@pytest.mark.parametrize("kind, argument, values", BAD)
def test_a_bad_number_is_named(kind, argument, values):
    for value in values + NO_NUMBERS:
        with pytest.raises(ValueError, match=argument):
            getattr(mxrec, kind + "Optimizer")(**{"learning_rate": 0.1, argument: value})
            pytest.fail(f"{argument}={value!r} was accepted")


@pytest.mark.parametrize("argument, value", [("beta2", 1 - 1e-9), ("epsilon", 1e-40)])
def test_a_number_that_float32_puts_out_of_range_trains_no_rows(sess, argument, value):
    optimizer = mxrec.AdamOptimizer(**{argument: value})
    optimizer.minimize(tf.Variable(1.0, dtype=tf.float64) ** 2)
    with pytest.raises(ValueError, match=f"{argument} must be .* rounded to float32"):
        Driver(sess, optimizer=optimizer).step([7], [1, 1])


def test_a_bad_name_is_refused():
    for name in ("", None, 7):
        with pytest.raises(ValueError, match="name"):
            mxrec.AdamWOptimizer(name=name)


def test_the_ends_of_adamws_ranges_work(sess):
    still = Driver.holding(sess, [[1.0]], mxrec.AdamWOptimizer(0, 0, 0, 0), name="still")
    fast = Driver.holding(sess, [[1.0]], mxrec.AdamWOptimizer(10, np.float32(10)), name="fast")
    still.step([0], [1])
    fast.step([0], [1])
    still.assert_holds({0: [1]})
    fast.assert_holds({0: [1 - 100 - 10]})


@pytest.mark.parametrize(
    "form",
    [
        tf.constant,
        lambda value: tf.constant(value, tf.float64),
        lambda value: tf.Variable(value, use_resource=True),
        lambda value: tf.Variable(value, use_resource=False),
        lambda value: lambda: value,
        lambda value: lambda: tf.constant(value),
    ],
    ids=["tensor", "float64", "variable", "ref variable", "callable", "callable tensor"],
)
def test_each_number_may_be_a_tensor_or_a_callable(sess, form):
    numbers = (0.1, 2.0, 0.5, 0.75, 0.25)
    driver = Driver(sess, 3, 4, mxrec.AdamWOptimizer(*map(form, numbers)), initializer=1.0)
    sess.run(tf.global_variables_initializer())
    expected = model.Model(3, 4, lambda key: np.ones(3), model.adamw(*numbers))
    for seed in range(2):
        driver.step([1], eighths(seed, 1, 3))
        expected.step([1], eighths(seed, 1, 3))
    driver.assert_holds(expected.contents())


def test_a_fed_rate_is_read_and_checked_at_each_step(sess):
    driver = Driver.holding(sess, [[0.0]])
    rate = tf.placeholder(tf.float32)
    loss = mxrec.embedding_lookup(driver.table, [0])
    update = apply_to(mxrec.AdamWOptimizer(rate, weight_decay=0.0), loss)
    sess.run(update, {rate: 1.0})
    for bad in (NAN, INF, -1.0, 11.0):
        with run_fails(tf.errors.InvalidArgumentError, "learning_rate"):
            sess.run(update, {rate: bad})
    with pytest.raises(tf.errors.InvalidArgumentError):
        sess.run(update, {rate: [0.1, 0.2]})
    # Under a steady gradient Adam moves by its rate, unless a refused step was counted.
    sess.run(update, {rate: 0.25})
    driver.assert_holds({0: [-1.25]})


def test_a_bad_fed_rate_does_not_reach_an_ordinary_variable(sess):
    variable, rate = tf.Variable([1.0]), tf.placeholder(tf.float32, [])
    update = mxrec.AdamWOptimizer(rate).minimize(tf.nn.l2_loss(variable))
    sess.run(tf.global_variables_initializer())
    with run_fails(tf.errors.InvalidArgumentError, "learning_rate"):
        sess.run(update, {rate: NAN})
    assert sess.run(variable) == [1]


def test_a_tensor_that_is_no_scalar_number_is_refused(runtime, graph):
    loss = mxrec.embedding_lookup(mxrec.get_embedding_table("item", 1, 4), [0])
    for rate in (tf.constant([0.1, 0.2]), tf.constant("fast"), lambda: "fast", lambda: 11.0):
        with pytest.raises(ValueError, match="learning_rate"):
            apply_to(mxrec.AdamWOptimizer(rate), loss)


def test_a_keras_schedule_is_taken_at_the_updates_so_far(sess):
    schedule = tensorflow.keras.optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    driver = Driver.holding(sess, [[0.0]])
    variable = tf.Variable(0.0)
    loss = mxrec.embedding_lookup(driver.table, [0]) + variable
    update = mxrec.AdamWOptimizer(schedule, weight_decay=0.0).minimize(loss)
    sess.run(tf.global_variables_initializer())
    for position in (-1, -1.5, -1.75):
        sess.run(update)
        driver.assert_holds({0: [position]})
        assert_close(sess.run(variable), position)


def test_scripts_may_read_and_reassign_the_rate(sess):
    optimizer = mxrec.AdamWOptimizer(0.5, weight_decay=0.0)
    assert not hasattr(optimizer, "_learning_rate")
    assert optimizer._lr == 0.5
    optimizer._lr = optimizer._lr * tf.constant(4.0)
    driver = Driver.holding(sess, [[0.0]], optimizer)
    driver.step([0], [1])
    driver.assert_holds({0: [-2]})
