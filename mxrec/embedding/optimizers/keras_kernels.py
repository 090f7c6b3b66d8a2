"""Which kernel has the formula of each of Keras's optimizers, and with which numbers."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, NamedTuple, Sequence

import tensorflow.compat.v1 as tf

from mxrec.backends.interface import Rule
from mxrec.embedding.optimizers.catalog import RULES


class Kernel(NamedTuple):
    """A rule that takes a Keras optimizer's step.

    Attributes:
      numbers: gives the rule's hyperparameters, from the optimizer's present rate and the number of
        steps that it has taken.
      rate_in_gradient: whether the gradient is to be multiplied beforehand by that rate.
    """

    rule: Rule
    numbers: Callable[..., Sequence[Any]]
    rate_in_gradient: bool = False


class Arguments:
    """A Keras optimizer's arguments as attributes. The legacy ones show only some that way.

    Attributes:
      decay: the weight decay that the rows get, if any.
    """

    def __init__(self, optimizer: Any, is_legacy: bool, decay: Any = None) -> None:
        self.optimizer, self.is_legacy = optimizer, is_legacy
        self.decay = None if isinstance(decay, (int, float)) and decay == 0 else decay

    def __getattr__(self, name: str) -> Any:
        value = getattr(self.optimizer, name, None)
        if value is None:
            return self.now(name)
        return value if isinstance(value, (int, float)) else tf.cast(value, tf.float32)

    def now(self, name: str) -> float:
        """An argument that decides the rule or its initial state, or 0 if there is no such."""
        raise NotImplementedError


def kernel_for(of: Arguments) -> Kernel | None:
    """For an object of one of Keras's own classes, as a subclass may have changed any part."""
    make = _KERNELS.get(type(of.optimizer).__name__)
    if getattr(of.optimizer, "amsgrad", False) or (of.decay is not None and make is not _adam):
        return None
    return None if make is None else make(of)


def _kernel(name: str, numbers: Callable[..., Sequence[Any]], *initial: float) -> Kernel:
    rule = dataclasses.replace(RULES[name], vectors=initial) if initial else RULES[name]
    return Kernel(rule, numbers)


def _sgd(of: Arguments) -> Kernel:
    if not of.now("momentum"):
        return _kernel("sgd", lambda rate, _: [rate])
    # Keras's velocity is of steps and not of gradients, which differs once the rate changes.
    kernel = _kernel("momentum", lambda *_: [1.0, of.momentum, of.now("nesterov")])
    return kernel._replace(rate_in_gradient=True)


def _adagrad(of: Arguments) -> Kernel:
    # The rule has no epsilon, so the accumulator starts with it.
    initial, epsilon = of.now("initial_accumulator_value"), of.now("epsilon")
    initial = (initial**0.5 + epsilon) ** 2 if of.is_legacy else initial + epsilon
    return _kernel("adagrad", lambda rate, _: [rate], initial)


def _adam(of: Arguments) -> Kernel:
    corrected = of.now("adaptive_epsilon")  # Only `tf_keras` has that.
    plain = of.decay is None and not corrected

    def numbers(rate: tf.Tensor, steps: tf.Tensor) -> list[Any]:
        # Keras corrects the bias by the optimizer's steps, of which a table may have missed some.
        betas, ordinal = [of.beta_1, of.beta_2], tf.cast(steps + 1, tf.float32)
        if plain:
            return [rate, *betas, of.epsilon, ordinal]
        # Keras adds epsilon before it corrects the second moment, and this rule does so after.
        epsilon = of.epsilon if corrected else of.epsilon / tf.sqrt(1 - betas[1] ** ordinal)
        decay = 0.0 if of.decay is None else tf.cast(of.decay, tf.float32)
        return [rate, *betas, epsilon, decay, ordinal]

    return _kernel("adam" if plain else "adamw", numbers)


def _rmsprop(of: Arguments) -> Kernel:
    centered = bool(of.now("centered"))
    power = 2 if of.is_legacy and not of.now("momentum") else 1  # There it is outside the root.
    return _kernel(
        "rmsprop_centered" if centered else "rmsprop",
        lambda rate, _: [rate, of.rho, of.momentum, of.epsilon**power],
        *[0.0] * (2 + centered),
    )


def _adadelta(of: Arguments) -> Kernel:
    return _kernel("adadelta", lambda rate, _: [rate, of.rho, of.epsilon])


def _ftrl(of: Arguments) -> Kernel:
    strengths = [f"{kind}_regularization_strength" for kind in ("l1", "l2", "l2_shrinkage")]
    names = ["learning_rate_power", *strengths, "beta"]
    initial = of.now("initial_accumulator_value"), 0.0
    return _kernel("ftrl", lambda rate, _: [rate, *(getattr(of, n) for n in names)], *initial)


_KERNELS = {
    "SGD": _sgd,
    "Adagrad": _adagrad,
    "Adam": _adam,
    "AdamW": _adam,
    "RMSprop": _rmsprop,
    "Adadelta": _adadelta,
    "Ftrl": _ftrl,
}
