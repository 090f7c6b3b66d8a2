"""A model's dense weights and optimizer as named arrays, which the `Checkpoint` callback stores."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np
import tensorflow as tf

from mxrec import distributed
from mxrec.checkpoint.coordination import collective
from mxrec.checkpoint.dense.named_arrays import UNNAMED, Arrays
from mxrec.checkpoint.load.matching import Matching, State
from mxrec.compat.keras import versions
from mxrec.embedding.lifecycle import get_rank_size
from mxrec.format.files import checksum
from mxrec.keras import tokens
from mxrec.keras.dense_weights import dense_weights, describe, remember
from mxrec.runtime.ranks import drift
from mxrec.runtime.ranks.dense import is_local

_RESET = 'To take the weights and start the optimizer anew, pass optimizer_state="reset"'
_ONLY_ROWS = (
    "If its dense layers have changed, give the callback a new folder, and take only the rows with "
    "mxrec.EmbeddingTableSaver(mxrec.keras.get_tables(model)).load"
)


def step_of(model: Any) -> int:
    """The batches that the model's optimizer has seen."""
    return int(versions.counter(versions.inside(model.optimizer)).numpy())


def arrays_of(model: Any) -> Arrays:
    """It is collective."""
    weights = _common_values(dense_weights(model))
    return {
        "labels": np.array(remember(model), str),
        "optimizer_kind": np.array(_optimizer_kind(model)),
        **{f"model.{index}": each for index, each in enumerate(weights)},
        **{f"optimizer.{i}": _array(each) for i, each in enumerate(_optimizer_state(model))},
    }


def assignment(model: Any, stored: Arrays, matching: Matching, folder: str) -> Callable[[], None]:
    """Checks that the stored arrays fit the model, and gives the function that assigns them."""
    state, weights = matching.state, _listed("model", stored)
    order = _moved_order(model, stored, has_new_tables=matching.missing == "empty")
    weights = [weights[index] for index in order] if order else weights
    pairs = _paired("model", dense_weights(model), weights, folder, _ONLY_ROWS)
    if getattr(model, "optimizer", None) is not None:
        own, saved = _optimizer_state(model), _listed("optimizer", stored)
        if _shapes(own) != _shapes(saved) and tokens.SHAPE not in _shapes([v for v, _ in pairs]):
            # Some optimizers keep slots for proxy weights, whose number changes with the tables.
            own, saved = ([v for v in each if v.shape != tokens.SHAPE] for each in (own, saved))
        kind = _optimizer_kind(model)
        stored_kind = str(stored.get("optimizer_kind", kind))
        # Slots do not say whose they are, so they cannot follow weights that have moved.
        is_stuck = bool(order) and any(_shapes(saved))
        fits = stored_kind == kind and _shapes(own) == _shapes(saved) and not is_stuck
        if state is State.LOAD or (state is State.RESET_OTHER_KINDS and fits):
            if stored_kind != kind:
                raise ValueError(
                    f"the checkpoint in {folder} has the state of the optimizer {stored_kind}, "
                    f"not of {kind}. {_RESET}"
                )
            if is_stuck:
                raise ValueError(
                    f"the checkpoint in {folder} has the model's dense layers in another order, "
                    f"so its optimizer's state does not fit. {_RESET}"
                )
            pairs += _paired("optimizer", own, saved, folder, _RESET)
        elif step_of(model):
            raise ValueError(
                'with optimizer_state="reset", the optimizer must not have taken a step; '
                "compile the model with a new one"
            )

    def assign() -> None:
        for variable, array in pairs:
            variable.assign(array.astype(tf.as_dtype(variable.dtype).as_numpy_dtype))
        remember(model)

    return assign


def _moved_order(model: Any, stored: Arrays, has_new_tables: bool) -> list[int] | None:
    """The stored number of each weight, if the same layers now come in another order.

    Keras orders layers by their depth, which a new feature can change. The names that it makes up
    follow only the order in which layers were made, so they count only where there is a new table.
    """
    own, saved = [label for label, _ in describe(model)], list(map(str, stored.get("labels", ())))
    if own == saved or sorted(own) != sorted(saved) or len(set(own)) < len(own):
        return None
    moved = [label for label, other in zip(own, saved) if label != other]
    if not has_new_tables and all(UNNAMED in label for label in moved):
        return None
    return list(map(saved.index, own))


def _paired(
    owner: str, variables: Sequence[Any], arrays: Sequence[np.ndarray], folder: str, advice: str
) -> list[tuple[Any, np.ndarray]]:
    own, saved = _shapes(variables), _shapes(arrays)
    if own != saved:
        raise ValueError(
            f"the checkpoint in {folder} has {owner} variables of the shapes {saved}, "
            f"and this {owner} has {own}. Build and compile the model as it was saved, and "
            f"call a subclassed one once before it is restored. {advice}"
        )
    return list(zip(variables, arrays))


def _shapes(variables: Sequence[Any]) -> list[tuple[int, ...]]:
    return [tuple(variable.shape) for variable in variables]


def _listed(owner: str, stored: Arrays) -> list[np.ndarray]:
    count = sum(name.startswith(f"{owner}.") for name in stored)
    return [stored[f"{owner}.{index}"] for index in range(count)]


def _optimizer_kind(model: Any) -> str:
    """The name of the class of Keras's that the optimizer is, or derives from."""
    classes = type(versions.inside(model.optimizer)).__mro__
    return next(kind.__name__ for kind in classes if versions.is_keras_own(kind))


def _optimizer_state(model: Any) -> list[Any]:
    with model.distribute_strategy.scope():
        versions.build(model.optimizer, model.trainable_variables)
    return versions.state_of(model.optimizer)


def _array(variable: Any) -> np.ndarray:
    array = np.asarray(variable.numpy())
    return array if array.dtype.kind in "biufc" else array.astype(np.float32)  # bfloat16


def _common_values(weights: Sequence[Any]) -> list[np.ndarray]:
    """The values that stand for all ranks. Trained ones must agree, and statistics are averaged."""
    arrays = [_array(weight) for weight in weights]
    if get_rank_size() == 1:
        return arrays
    shared = [index for index, weight in enumerate(weights) if not is_local(weight)]
    trained = [index for index in shared if weights[index].trainable]
    drift.refuse_drift({f"{weights[i].name} (weight {i})": arrays[i] for i in trained})
    others = [i for i in shared if not weights[i].trainable and arrays[i].dtype.kind == "f"]
    checksums = collective.together(
        "save: comparing statistics", lambda: [checksum(arrays[i].tobytes()) for i in others]
    )
    for index, by_rank in zip(others, zip(*checksums)):
        if len(set(by_rank)) > 1:
            arrays[index] = distributed.allreduce(arrays[index], "mean").numpy()
    return arrays
