"""Each rule's arithmetic, on rows and on ordinary variables."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests import model
from tests.driver import Driver, assert_close, eighths

DIM = 21  # One full vector at every SIMD level, and a tail.
START = eighths(0, 6, DIM)
SOME_ROWS = [[0, 1, 0], [1, 2, 3, 3, 3], [], [0, 4], [4, 3, 2, 1, 0]]
EVERY_ROW = [[0, 1, 2, 3, 4, 5, 2, 2]] * 4
L1, L2 = "l1_regularization_strength", "l2_regularization_strength"
SHRINKAGE = "l2_shrinkage_regularization_strength"

STOCK = [
    ("SGD", (0.5,), {}),
    ("SGD", (), {"learning_rate": 0.25, "use_locking": True, "name": "descent"}),
    ("Momentum", (0.1, 0.9), {}),
    ("Momentum", (0.1, 0.5, False, "heavy_ball", True), {}),
    ("Adagrad", (0.5,), {}),
    ("Adagrad", (0.5, 2.0, True), {}),
    ("Adam", (), {}),
    ("Adam", (0.1,), {"beta1": 0.5, "beta2": 0.75, "epsilon": 0.1}),
    ("Ftrl", (0.5,), {}),
    ("Ftrl", (0.5,), {"initial_accumulator_value": 0.0, L1: 1.0, L2: 0.5}),
    ("Ftrl", (0.5, -0.3, 0.5, 0.25, 0.125, False, "leader", "n", "z", 0.25), {}),
    ("Ftrl", (0.5,), {"learning_rate_power": 0.0, SHRINKAGE: 0.5}),
    ("RMSProp", (0.1,), {}),
    ("RMSProp", (0.1, 0.5, 0.75, 0.25, True, False, "root"), {}),
    ("RMSProp", (0.1,), {"centered": True, "decay": 0.75, "momentum": 0.5}),
    ("Adadelta", (), {"learning_rate": 50.0}),
    ("Adadelta", (0.5, 0.75, 0.25, True, "delta"), {}),
]

MODELLED = {
    "adamw": (lambda: mxrec.AdamWOptimizer(), model.adamw()),
    "adamw, every option": (
        lambda: mxrec.AdamWOptimizer(0.1, 2.0, 0.5, 0.75, 0.25),
        model.adamw(0.1, 2.0, 0.5, 0.75, 0.25),
    ),
    "adamw, no memory": (
        lambda: mxrec.AdamWOptimizer(learning_rate=0.1, weight_decay=0.0, beta_1=0.0, beta_2=0.0),
        model.adamw(0.1, 0.0, 0.0, 0.0),
    ),
    "adamw by row": (
        lambda: mxrec.AdamWOptimizer(0.1, bias_correction="row"),
        model.adamw(0.1, per_row=True),
    ),
    "lazy adam": (lambda: mxrec.AdamOptimizer(0.1, epsilon=0.1), model.adam(0.1, epsilon=0.1)),
    "row-wise adagrad": (
        lambda: mxrec.RowWiseAdagradOptimizer(0.5, initial_accumulator_value=2.0),
        model.adagrad(0.5, 2.0, row_wise=True),
    ),
}


def assert_matches_stock(sess, ours, theirs, batches):
    """Trains rows and a variable with each optimizer, side by side."""
    driver = Driver.holding(sess, START)
    stock_rows, stock_dense, dense = (tf.Variable(value) for value in (START, START[0], START[0]))

    def loss(rows, variable):
        return tf.reduce_sum(rows * driver.values) + tf.nn.l2_loss(variable - 3)

    rows = mxrec.embedding_lookup(driver.table, driver.ids)
    updates = [
        theirs.minimize(loss(tf.gather(stock_rows, driver.ids), stock_dense)),
        ours.minimize(loss(rows, dense), var_list=[*mxrec.get_sparse_embedding(), dense]),
    ]
    sess.run(tf.global_variables_initializer())
    for seed, ids in enumerate(batches):
        sess.run(updates, {driver.ids: ids, driver.values: eighths(seed, len(ids), DIM)})
    expected_rows, expected_dense, actual_dense = sess.run([stock_rows, stock_dense, dense])
    driver.assert_holds(dict(enumerate(expected_rows)))
    assert_close(actual_dense, expected_dense)


@pytest.mark.parametrize("kind, arguments, options", STOCK)
def test_a_rule_equals_its_tensorflow_counterpart(sess, kind, arguments, options):
    ours = getattr(mxrec, kind + "Optimizer")
    theirs = getattr(tf.train, kind.replace("SGD", "GradientDescent") + "Optimizer")
    # TensorFlow's Adam also moves the rows that a batch leaves out.
    batches = EVERY_ROW if kind == "Adam" else SOME_ROWS
    assert_matches_stock(sess, ours(*arguments, **options), theirs(*arguments, **options), batches)


def test_ftrls_beta_is_more_l2(sess):
    # That is how TensorFlow defines it, in the versions that have it.
    theirs = tf.train.FtrlOptimizer(0.5, **{L2: 0.25 + 3.0 / (2 * 0.5)})
    assert_matches_stock(sess, mxrec.FtrlOptimizer(0.5, beta=3.0, **{L2: 0.25}), theirs, SOME_ROWS)


@pytest.mark.parametrize("kind", MODELLED)
def test_a_rule_equals_its_formula(sess, kind):
    make, rule = MODELLED[kind]
    driver = Driver.holding(sess, START)
    variable = tf.Variable(START)
    rows = mxrec.embedding_lookup(driver.table, driver.ids)
    update = make().minimize(tf.reduce_sum(rows * driver.values) + tf.nn.l2_loss(variable - 3))
    sess.run(tf.global_variables_initializer())

    expected = model.Model(DIM, 6, START.__getitem__, rule)
    expected.lookup(range(6))
    dense, dense_state = np.float64(START), {}
    for t, ids in enumerate(SOME_ROWS, 1):
        gradients = eighths(t, len(ids), DIM)
        sess.run(update, {driver.ids: ids, driver.values: gradients})
        expected.step(ids, gradients)
        dense = rule(dense, dense - 3, dense_state, t)
        driver.assert_holds(expected.contents())
    assert_close(sess.run(variable), dense)
    np.testing.assert_array_equal(driver.contents()[5], START[5])


def test_a_zero_gradient_still_takes_adamws_step(sess):
    driver = Driver.holding(sess, [[2.0]], mxrec.AdamWOptimizer(0.5, 0.5))
    driver.step([0], [0])
    driver.assert_holds({0: [1.5]})


@pytest.mark.parametrize(
    "make, rule",
    [
        (lambda: mxrec.SGDOptimizer(0.5), model.sgd(0.5)),
        (lambda: mxrec.AdagradOptimizer(0.5), model.adagrad(0.5)),
        MODELLED["adamw by row"],
    ],
    ids=["sgd", "adagrad", "adamw"],
)
def test_a_gradient_that_is_not_finite_harms_no_row(sess, warnings_logged, make, rule):
    driver = Driver.holding(sess, START, make(), name="poisoned")
    expected = model.Model(DIM, 6, START.__getitem__, rule)
    ids = [0, 1, 2, 3, 3, 4, 4, 5]
    clean = eighths(1, len(ids), DIM)
    poisoned = clean.copy()
    poisoned[0, 0] = poisoned[3, 7] = np.nan
    poisoned[2, -1] = -np.inf

    for gradients, warnings in [(clean, 0), (poisoned, 1), (clean, 1)]:
        driver.step(ids, gradients)
        assert len(warnings_logged) == warnings
        expected.step(ids, gradients)
        driver.assert_holds(expected.contents())
    assert driver.stats("nonfinite") == {"nonfinite": 3}
    assert "poisoned" in warnings_logged[0]


@pytest.mark.parametrize(
    "make, huge",
    [
        (lambda: mxrec.SGDOptimizer(100.0), 1e37),
        (lambda: mxrec.MomentumOptimizer(100.0, 0.5), 1e37),
        (lambda: mxrec.AdagradOptimizer(0.5), 1e20),
        (lambda: mxrec.RowWiseAdagradOptimizer(0.5), 1e20),
        (lambda: mxrec.AdamOptimizer(0.5), 1e21),
        (lambda: mxrec.AdamWOptimizer(0.5, bias_correction="row"), 1e21),
        (lambda: mxrec.FtrlOptimizer(0.5), 1e20),
        (lambda: mxrec.RMSPropOptimizer(0.5, centered=True), 1e20),
        (lambda: mxrec.AdadeltaOptimizer(0.5), 1e20),
    ],
)
def test_a_finite_gradient_whose_step_overflows_is_skipped(sess, warnings_logged, make, huge):
    # Id `i` gets the huge number in column `i`. The last id's row starts alike and is spared.
    ids = np.arange(DIM + 1)
    driver = Driver.holding(sess, np.ones((DIM + 1, DIM)), make())
    driver.step(ids[:-1], np.eye(DIM) * huge + 1)
    driver.assert_holds(dict.fromkeys(ids, np.ones(DIM)))
    assert driver.stats("nonfinite") == {"nonfinite": DIM} and len(warnings_logged) == 1
    driver.step(ids, np.ones((DIM + 1, DIM)))
    rows = driver.read(ids)
    assert (rows != 1).all()
    assert_close(rows, np.tile(rows[-1], (DIM + 1, 1)))


def test_a_huge_step_that_stays_finite_is_taken(sess):
    driver = Driver.holding(sess, np.zeros((1, DIM)), mxrec.SGDOptimizer(1.0))
    driver.step([0], np.full(DIM, -3e38))
    driver.assert_holds({0: np.full(DIM, 3e38)})


def test_a_pooled_gradient_that_is_not_finite_stays_in_its_bag(sess):
    driver = Driver.holding(sess, np.zeros((4, 1)))
    loss = mxrec.embedding_lookup_sparse(driver.table, [[0, 1], [2, 3]]) * [[np.inf], [2.0]]
    sess.run(mxrec.SGDOptimizer(1.0).minimize(loss))
    driver.assert_holds({0: [0], 1: [0], 2: [-1], 3: [-1]})
    assert driver.stats("nonfinite") == {"nonfinite": 2}
