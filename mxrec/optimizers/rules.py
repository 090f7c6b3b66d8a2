"""The rules in stock ops, for ordinary variables and for rows on a device.

Each has a twin of the same name in cpp/core/simd/rules.inc, with the same hyperparameters in the
same order. `Rule` describes the arguments.
"""

from __future__ import annotations

from typing import List, Tuple

import tensorflow.compat.v1 as tf

from mxrec.runtime import compat

Tensors = List[tf.Tensor]
Updated = Tuple[tf.Tensor, Tensors]


def sgd(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    return w - hyper[0] * g, []


def momentum(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    rate, decay, nesterov = hyper
    velocity = decay * state[0] + g
    return w - rate * compat.where(nesterov > 0, g + decay * velocity, velocity), [velocity]


def adagrad(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    squares = state[0] + g * g
    return w - hyper[0] * g / tf.sqrt(squares), [squares]


def row_wise_adagrad(
    w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor
) -> Updated:
    squares = state[0] + tf.reduce_mean(g * g, axis=1, keepdims=True)
    return w - hyper[0] / tf.sqrt(squares) * g, [squares]


def _moments(state: Tensors, g: tf.Tensor, beta_1: tf.Tensor, beta_2: tf.Tensor) -> Tensors:
    return [beta_1 * state[0] + (1 - beta_1) * g, beta_2 * state[1] + (1 - beta_2) * g * g]


def adam(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    rate, beta_1, beta_2, epsilon = hyper
    m, v = _moments(state, g, beta_1, beta_2)
    size = rate * tf.sqrt(1 - beta_2**t) / (1 - beta_1**t)
    return w - size * m / (tf.sqrt(v) + epsilon), [m, v]


def adamw(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    rate, beta_1, beta_2, epsilon, decay = hyper
    m, v = _moments(state, g, beta_1, beta_2)
    size = rate / (1 - beta_1**t)
    return (1 - rate * decay) * w - size * m / (tf.sqrt(v / (1 - beta_2**t)) + epsilon), [m, v]


def adamw_row(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    steps = state[2] + 1
    w, moments = adamw(w, state, g, hyper, steps)
    return w, [*moments, steps]


def ftrl(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    rate, power, l1, l2, shrinkage, beta = hyper
    squares = state[0] + g * g
    raised = squares**-power
    linear = state[1] + (g + 2 * shrinkage * w - (raised - state[0] ** -power) / rate * w)
    excess = tf.minimum(tf.maximum(linear, -l1), l1) - linear
    return tf.div_no_nan(excess, (raised + beta) / rate + 2 * l2), [squares, linear]


def rmsprop(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    """Also `rmsprop_centered`, whose state has the mean gradient as its third vector."""
    rate, decay, momentum, epsilon = hyper
    squares = decay * state[0] + (1 - decay) * g * g
    means = [decay * mean + (1 - decay) * g for mean in state[2:]]
    spread = squares - means[0] * means[0] if means else squares
    step = momentum * state[1] + rate * g / tf.sqrt(spread + epsilon)
    return w - step, [squares, step, *means]


def adadelta(w: tf.Tensor, state: Tensors, g: tf.Tensor, hyper: Tensors, t: tf.Tensor) -> Updated:
    rate, rho, epsilon = hyper
    squares = rho * state[0] + (1 - rho) * g * g
    step = tf.sqrt(state[1] + epsilon) / tf.sqrt(squares + epsilon) * g
    return w - rate * step, [squares, rho * state[1] + (1 - rho) * step * step]
