"""Canned Estimators on either twin's columns."""

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

from tests.feature_columns.twins import SIZE, matrix, stock

FORMS = {"v1": tf.estimator, "v2": tf2.estimator}


def examples(side, seed, count=12):
    random = np.random.RandomState(seed)
    features = {
        "user": side.values(random.randint(0, SIZE, count)),
        "seen": side.values(random.randint(-1, SIZE, (count, 3))),
        "price": random.rand(count).astype(np.float32),
    }
    return features, random.randint(0, 2, count)


def inputs(data, batch=4):
    return lambda: tf.data.Dataset.from_tensor_slices(data).batch(batch)


def halves(side):
    """The wide and the deep columns. Both have the ids, and both have one embedding column."""
    user, seen, price = side.ids("user"), side.ids("seen"), stock.numeric_column("price")
    embedded = side.embedding(user)
    return [user, seen, embedded], [embedded, side.embedding(seen, "sqrtn"), price]


def wide_and_deep(form, side, folder, mixins=(), **options):
    kind = FORMS[form].DNNLinearCombinedClassifier
    if form == "v1":
        rules = tf.train.FtrlOptimizer, tf.train.AdagradOptimizer
        options["input_layer_partitioner"] = tf.min_max_variable_partitioner(2)
    else:
        rules = tf2.keras.optimizers.Ftrl, tf2.keras.optimizers.Adagrad
        options["loss_reduction"] = tf2.keras.losses.Reduction.SUM
    wide, deep = halves(side)
    return (type("Canned", (*mixins, kind), {}) if mixins else kind)(
        model_dir=str(folder),
        linear_feature_columns=wide,
        linear_optimizer=lambda: rules[0](0.3),
        dnn_feature_columns=deep,
        dnn_optimizer=lambda: rules[1](0.2),
        dnn_hidden_units=[4],
        dnn_activation_fn=tf.tanh,
        **options,
    )


class SameKernels(tf.train.SessionRunHook):
    """Random values depend on a graph's other ops, so the twins would not start alike."""

    def after_create_session(self, session, coord):
        for variable in session.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES):
            if "kernel" in variable.name:
                variable.load(matrix("kernel", variable.shape.as_list()), session)


def logits(estimator, data):
    return np.array([each["logits"] for each in estimator.predict(inputs(data))])
