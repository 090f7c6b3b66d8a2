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


def single(name, form, side, folder):
    """With its default optimizer, and three units."""
    wide, deep = halves(side)
    arguments = ([4], deep) if name == "DNNClassifier" else (wide[:2],)
    return getattr(FORMS[form], name)(*arguments, model_dir=str(folder), n_classes=3)


def in_a_session(estimator, side, days):
    """The logits for the examples of seed 0 after days of training, each with new optimizers.

    It builds one graph, where an Estimator's methods would each build their own.
    """
    with tf.Graph().as_default(), tf.Session() as sess:
        tf.train.create_global_step()
        data = examples(side, 0)
        fed = tf.nest.map_structure(lambda x: tf.placeholder(x.dtype, [None, *x.shape[1:]]), data)
        spec = estimator.model_fn(*fed, "train", estimator.config)

        def feeds(data, part=slice(None)):
            return {key: x[part] for key, x in zip(tf.nest.flatten(fed), tf.nest.flatten(data))}

        sess.run([tf.global_variables_initializer(), tf.tables_initializer()])
        SameKernels().after_create_session(sess, None)
        for seed in days:
            sess.run([each.initializer for each in tf.global_variables() if not each.trainable])
            for start in range(0, 12, 4):
                sess.run(spec.train_op, feeds(examples(side, seed), slice(start, start + 4)))
        return sess.run(spec.predictions["logits"], feeds(data))


class SameKernels(tf.train.SessionRunHook):
    """Random values depend on a graph's other ops, so the twins would not start alike."""

    def after_create_session(self, session, coord):
        for variable in session.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES):
            if "kernel" in variable.name:
                variable.load(matrix("kernel", variable.shape.as_list()), session)


def logits(estimator, data):
    return np.array([each["logits"] for each in estimator.predict(inputs(data))])
