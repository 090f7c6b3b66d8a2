"""Rows take exactly the gradients that the Keras optimizer applies."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec.keras import layers
from tests.driver import Driver, assert_close
from tests.keras_layers.models import (
    GRADIENT,
    IDS,
    OTHER_GRADIENT,
    OTHER_IDS,
    assert_same_rows,
    assert_took,
    compiled,
    dot,
    gradients_of,
    on_ids,
    rows_of,
    sgd_layer,
)

BOTH_IDS, BOTH_GRADIENTS = np.vstack([IDS, OTHER_IDS]), np.vstack([GRADIENT, OTHER_GRADIENT])
STOCK = [
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl"),
    *("Lamb", "Lion", "Muon", "Nadam", "RMSprop", "SGD"),
]


def traced(function):
    return tf.function(function, autograph=False)


eager_and_traced = pytest.mark.parametrize("wrap", [lambda f: f, traced], ids=["eager", "traced"])


def adamw_layer(**arguments):
    rate = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    return layers.Embedding(2, 64, optimizer=mxrec.AdamWOptimizer(rate), name="item", **arguments)


def session_rows(*steps):
    """What the session API makes of the table of `adamw_layer`."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as sess:
        first = tf.compat.v1.random_normal_initializer(0, 0.05)
        rate = [0.1]
        driver = Driver(sess, 2, 64, mxrec.AdamWOptimizer(lambda: rate[0]), initializer=first)
        for index, (ids, gradient) in enumerate(steps):
            rate[0] = 0.1 * 0.5**index
            driver.step(ids.ravel(), gradient, padding_id=1000 + index)  # A new op for each rate.
        return driver.contents()


def step(model, optimizer, ids=IDS, gradient=GRADIENT):
    optimizer.apply(gradients_of(model, ids, gradient), model.trainable_variables)


class Subclassed(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, ids, training=False):
        return self.layer(ids)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (on_ids, {}),
        (on_ids, {"steps_per_execution": 2}),
        (on_ids, {"run_eagerly": True}),
        (Subclassed, {}),
    ],
)
def test_fit_gives_the_rows_of_the_session_api(make, options):
    layer = adamw_layer()
    model = compiled(make(layer), keras.optimizers.Adam(), **options)
    model.fit(BOTH_IDS, BOTH_GRADIENTS, batch_size=2, shuffle=False, verbose=0)
    assert_same_rows(rows_of(layer), session_rows((IDS, GRADIENT), (OTHER_IDS, OTHER_GRADIENT)))


@eager_and_traced
def test_a_tape_loop_gives_the_rows_of_the_session_api(wrap):
    layer, optimizer = adamw_layer(), keras.optimizers.Adam()
    run = wrap(lambda ids, gradient: step(layer, optimizer, ids, gradient))
    run(IDS, GRADIENT)
    run(OTHER_IDS, OTHER_GRADIENT)
    assert_same_rows(rows_of(layer), session_rows((IDS, GRADIENT), (OTHER_IDS, OTHER_GRADIENT)))


def test_a_traced_step_calls_no_python_and_copies_no_gradient():
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()
    optimizer.build(layer.trainable_variables)

    @traced
    def run(gradient):
        with tf.GradientTape() as tape:
            rows = layer(IDS.ravel(), training=True)
        weights = layer.trainable_variables
        optimizer.apply(tape.gradient(rows, weights, gradient), weights)

    graph = run.get_concrete_function(GRADIENT.reshape(6, 2)).graph
    (update,) = (op for op in graph.get_operations() if op.type == "MxrecUpdateTables")
    assert update.inputs[-1] is graph.inputs[0]
    run(GRADIENT.reshape(6, 2))
    compiled(on_ids(layer)).train_on_batch(IDS, GRADIENT)
    assert_took(layer, (IDS, 2 * GRADIENT))
    assert layer.rows.proxy.pending.next_place == 0  # No token was ever written.


@pytest.mark.parametrize("name", STOCK)
def test_every_stock_optimizer_trains_the_rows_and_its_weight_decay_leaves_them_alone(name):
    layer = sgd_layer()
    model = on_ids(layer, keras.layers.Dense(2, kernel_initializer="identity", trainable=False))
    optimizer = getattr(keras.optimizers, name)(weight_decay=0.5)
    step(model, optimizer)
    step(model, optimizer)
    assert_took(layer, (IDS, 2 * GRADIENT))


@pytest.mark.parametrize("shared", [False, True])
def test_a_layer_used_twice_or_two_on_one_table_take_one_step(shared):
    layer = adamw_layer()
    second = layers.Embedding(2, table=layer.params) if shared else layer
    inputs = [keras.Input((3,), dtype="int64") for _ in range(2)]
    output = keras.layers.Concatenate(0)([layer(inputs[0]), second(inputs[1])])
    model, optimizer = keras.Model(inputs, output), keras.optimizers.SGD()
    traced(lambda: step(model, optimizer, [IDS, OTHER_IDS], BOTH_GRADIENTS))()
    assert_same_rows(rows_of(layer), session_rows((BOTH_IDS, BOTH_GRADIENTS)))


@eager_and_traced
def test_a_gradient_that_is_never_applied_never_reaches_the_rows(wrap):
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()

    @wrap
    def run():
        gradients_of(layer, IDS, OTHER_GRADIENT)
        wanted = gradients_of(layer, IDS, GRADIENT)
        unwanted = gradients_of(layer, IDS, OTHER_GRADIENT)
        optimizer.apply(wanted, layer.trainable_variables)
        return unwanted

    run()
    run()
    assert_took(layer, (IDS, 2 * GRADIENT))


@eager_and_traced
def test_sums_and_multiples_of_gradients_hold_for_the_rows(wrap):
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()

    @wrap
    def run():
        (first,) = gradients_of(layer, IDS, GRADIENT)
        (second,) = gradients_of(layer, OTHER_IDS, OTHER_GRADIENT)
        optimizer.apply([(3 * first + second) / 2], layer.trainable_variables)

    run()
    assert_took(layer, (IDS, 1.5 * GRADIENT), (OTHER_IDS, OTHER_GRADIENT / 2))


@eager_and_traced
def test_clipping_by_hand_counts_the_rows_summed_by_id(wrap):
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()

    @wrap
    def run():
        gradients = [*gradients_of(layer, IDS, GRADIENT), tf.constant([3.0, 4.0])]
        optimizer.apply(tf.clip_by_global_norm(gradients, 1.0)[0][:1], layer.trainable_variables)

    run()
    sums = [GRADIENT[key == IDS].sum(0) for key in np.unique(IDS)]
    assert_took(layer, (IDS, GRADIENT / np.hypot(5, np.linalg.norm(sums))))


@pytest.mark.parametrize("part", ["forward", "backward", "apply", "branch"])
def test_any_part_of_a_step_may_be_a_function_of_its_own(part):
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()

    def own(name, function):
        return traced(function) if part == name else function

    def look_up(ids):
        return layer(ids, training=True)

    def branch(ids):
        return tf.cond(ids[0, 0] > 0, lambda: look_up(ids), lambda: tf.zeros([2, 3, 2]))

    forward = traced(branch) if part == "branch" else own("forward", look_up)

    def backward(ids, gradient):
        with tf.GradientTape() as tape:
            loss = dot(gradient, forward(ids))
        return tape.gradient(loss, layer.trainable_variables)

    backward = own("backward", backward)
    apply = own("apply", lambda gradients: optimizer.apply(gradients, layer.trainable_variables))
    first, second = backward(IDS, GRADIENT), backward(OTHER_IDS, OTHER_GRADIENT)
    backward(IDS, OTHER_GRADIENT)
    apply(second)
    apply(first)
    assert_took(layer, (IDS, GRADIENT), (OTHER_IDS, OTHER_GRADIENT))


def test_a_gradient_that_is_spent_or_too_old_is_refused():
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()
    old = gradients_of(layer, IDS, OTHER_GRADIENT)
    for _ in range(64):
        gradients_of(layer, IDS, GRADIENT)
    with pytest.raises(RuntimeError, match="latest 64"):
        optimizer.apply(old, layer.trainable_variables)
    layer, optimizer = sgd_layer(), keras.optimizers.SGD()
    latest = gradients_of(layer, IDS, GRADIENT)
    optimizer.apply(latest, layer.trainable_variables)
    with pytest.raises(RuntimeError, match="applied once"):
        optimizer.apply(latest, layer.trainable_variables)
    assert_took(layer, (IDS, GRADIENT))


@pytest.mark.parametrize("eagerly", [False, True])
def test_gradient_accumulation_takes_one_step_on_the_mean(eagerly):
    layer = sgd_layer()
    optimizer = keras.optimizers.SGD(gradient_accumulation_steps=2, loss_scale_factor=8.0)
    model = compiled(on_ids(layer), optimizer, run_eagerly=eagerly)
    for done in (0, 1):
        model.train_on_batch(IDS, GRADIENT)
        assert_took(layer, (IDS, GRADIENT / 2 * done), *[(OTHER_IDS, OTHER_GRADIENT / 2)] * done)
        model.train_on_batch(OTHER_IDS, OTHER_GRADIENT)
    assert_took(layer, (IDS, GRADIENT), (OTHER_IDS, OTHER_GRADIENT))


@eager_and_traced
def test_a_table_that_sits_out_calls_accumulates_what_a_variable_does(wrap):
    layer, optimizer = sgd_layer(), keras.optimizers.SGD(1.0, gradient_accumulation_steps=2)
    weights = [keras.Variable(0.0), keras.Variable(0.0), *layer.trainable_variables]
    optimizer.build(weights)

    @wrap
    def call(*factor):
        given = (
            [factor[0] * g for g in (1.0, *gradients_of(layer, IDS, GRADIENT))] if factor else []
        )
        optimizer.apply([tf.ones([]), *given], weights[: 1 + len(given)])

    for factor in ([1.0], [], [], [2.0], [4.0], [0.0], [0.0], [8.0]):
        call(*map(tf.constant, factor))
    assert weights[1].numpy() == -7
    assert_took(layer, (IDS, 7 * GRADIENT))


def test_negated_gradients_survive_accumulation():
    layer, optimizer = sgd_layer(), keras.optimizers.SGD(gradient_accumulation_steps=2)
    for factor in (-1, 0.5):
        (gradient,) = gradients_of(layer, IDS, GRADIENT)
        optimizer.apply([factor * gradient], layer.trainable_variables)
    assert_took(layer, (IDS, -GRADIENT / 4))


@pytest.mark.parametrize("eagerly", [False, True])
def test_mixed_precision_unscales_the_rows_gradient_and_skips_a_step_that_overflows(eagerly):
    layer = sgd_layer(dtype="mixed_float16")
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 1024.0, 2)
    model = compiled(on_ids(layer), optimizer, run_eagerly=eagerly)
    assert model(IDS).dtype == tf.float16
    overflowing = GRADIENT.copy()
    overflowing[0, 0, 0] = 100
    model.train_on_batch(IDS, overflowing)
    assert optimizer.dynamic_scale.numpy() == 512
    for _ in range(3):
        model.train_on_batch(IDS, GRADIENT)
    assert optimizer.dynamic_scale.numpy() == 1024
    assert_took(layer, (IDS, 3 * GRADIENT))


def test_use_ema_is_refused_by_name():
    with pytest.raises(ValueError, match="use_ema"):
        step(sgd_layer(), keras.optimizers.SGD(use_ema=True))


def test_accumulated_gradients_may_have_different_loss_scales():
    layer, inner = sgd_layer(), keras.optimizers.SGD(gradient_accumulation_steps=2)
    optimizer = keras.optimizers.LossScaleOptimizer(inner, 4.0, dynamic_growth_steps=1)
    step(layer, optimizer, gradient=4 * GRADIENT)
    step(layer, optimizer, gradient=8 * GRADIENT)
    assert_took(layer, (IDS, GRADIENT))


def test_xla_is_turned_off_by_compile_and_refused_in_a_function():
    layer = sgd_layer()
    with pytest.warns(UserWarning, match="jit_compile"):
        model = compiled(on_ids(layer), jit_compile=True)
    model.train_on_batch(IDS, GRADIENT)
    assert_took(layer, (IDS, GRADIENT))
    with pytest.raises(RuntimeError, match="jit_compile=False"):
        tf.function(lambda ids: layer(ids), jit_compile=True, autograph=False)(IDS)


def test_a_strategy_with_several_replicas_is_refused(monkeypatch):
    layer = sgd_layer()
    monkeypatch.setattr(type(tf.distribute.get_strategy()), "num_replicas_in_sync", 2)
    with pytest.raises(RuntimeError, match="2 replicas.*mpiexec"):
        layer(IDS)


def test_updates_that_would_leave_the_rows_untrained_are_refused():
    layer = sgd_layer()
    (weight,), (gradient,) = layer.trainable_variables, gradients_of(layer, IDS, GRADIENT)
    for update in (
        lambda: weight.assign_sub(0.1 * gradient),
        lambda: keras.optimizers.SGD().apply([gradient], [weight.value]),
        lambda: mxrec.SGDOptimizer(1.0).apply_gradients([(gradient, weight.value)]),
    ):
        with pytest.raises(RuntimeError, match="only a Keras 3 optimizer"):
            update()


@eager_and_traced
def test_a_gradient_needs_training(wrap):
    layer = sgd_layer()
    with pytest.raises(RuntimeError, match="Pass training=True"):
        wrap(lambda: gradients_of(layer, IDS, GRADIENT, training=False))()


def test_other_gradients_may_be_taken_without_training():
    layer, scale = sgd_layer(default_value=2.0), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(scale * layer(IDS))
    assert tape.gradient(loss, scale) == 24


def test_evaluate_predict_and_a_frozen_layer_change_no_table():
    layer = sgd_layer()
    model = compiled(on_ids(layer, keras.layers.Dense(2, kernel_initializer="identity")))
    model.train_on_batch(IDS, GRADIENT)
    before = layer.params.stats()
    model.evaluate(OTHER_IDS, GRADIENT, verbose=0)
    model.predict(OTHER_IDS, verbose=0)
    layer.trainable = False
    compiled(model).train_on_batch(OTHER_IDS, GRADIENT)
    reads = dict.fromkeys(("read_lookups", "read_misses"), 0)
    assert layer.params.stats()["read_lookups"] == 3 * np.size(OTHER_IDS)
    assert {**layer.params.stats(), **reads} == before
    assert_took(layer, (IDS, GRADIENT))


def test_freezing_one_layer_of_a_table_leaves_the_other_training():
    first = sgd_layer(trainable=False)
    second = layers.Embedding(2, table=first.params)
    first.trainable = False
    ids = keras.Input((3,), dtype="int64")
    model = keras.Model(ids, first(ids) + second(ids))
    step(model, keras.optimizers.SGD())
    assert_took(first, (IDS, GRADIENT))
    second.trainable = False
    assert not model.trainable_variables


def test_ragged_ids_train_in_fit_and_weights_get_their_gradient():
    layer = sgd_layer(layers.SquashedEmbedding, combiner="mean")
    bags, gradient = tf.ragged.constant([[1, 2], [], [2]], tf.int64), GRADIENT[0]
    ids = keras.Input((None,), dtype="int64", ragged=True)
    model = compiled(keras.Model(ids, layer(ids)))
    model.fit(tf.data.Dataset.from_tensors((bags, gradient)), shuffle=False, verbose=0)
    assert_took(layer, ([1, 2, 2], [gradient[0] / 2, gradient[0] / 2, gradient[2]]))

    summing, weights = layers.SquashedEmbedding(2, table=layer.params), tf.Variable([[1.0, 1.0]])
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(summing(np.array([[1, 2]]), tf.identity(weights), training=True))
    assert_close(tape.gradient(loss, weights), [[rows_of(layer)[key].sum() for key in (1, 2)]])
