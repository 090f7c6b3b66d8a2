"""A model's weights other than tables, and the labels by which a server finds them in a save.

A label is the names of the layers around a weight, and its place in the innermost one, such as
`tower/dense#1/0`. The number in a name that Keras has made up depends on what else the process has
built. So a label has that layer's rank among those of its kind instead.
"""

from __future__ import annotations

import collections
import contextlib
import re
from typing import Any, List, NamedTuple, Tuple

from mxrec.checkpoint.dense.named_arrays import UNNAMED
from mxrec.compat.keras import versions
from mxrec.compat.keras.versions import keras
from mxrec.keras.holder import has_automatic_name, holders_in
from mxrec.keras.proxy import proxy_of

# The label and the shape of each weight.
Description = List[Tuple[str, List[int]]]


class Position(NamedTuple):
    """Where the checkpoints of a model have a weight."""

    model: Description
    number: int


def _with_layers(model: Any) -> list[tuple[Any, list[Any]]]:
    """Each weight with the layers around it, the innermost last."""
    holders_in(model)  # It refuses what is no model.
    found: dict[int, tuple[Any, list[Any]]] = {}
    for layer in reversed(versions.sublayers(model)):
        with contextlib.suppress(ValueError):  # Keras 2 raises it for a model that is not built.
            for key, weight in {id(each): each for each in layer.weights}.items():
                _, layers = found.setdefault(key, (weight, []))
                # The same layers may be grouped into other models for serving.
                if not (layers and isinstance(layer, keras.Model)):
                    layers.insert(0, layer)
    return [(weight, layers) for weight, layers in found.values() if not proxy_of(weight)]


def dense_weights(model: Any) -> list[Any]:
    """By layer, so that freezing one does not change their order."""
    return [weight for weight, _ in _with_layers(model)]


def _made_up(layer: Any) -> tuple[str, int] | None:
    """The stem and the number of a layer's name, unless the user has chosen it."""
    if not has_automatic_name(layer):
        return None
    number = re.search(r"_([0-9]+)\Z", layer.name)
    return (layer.name[: number.start()], int(number[1])) if number else (layer.name, 0)


def describe(model: Any) -> Description:
    """In the order of `dense_weights`."""
    weights = _with_layers(model)
    numbers: dict[Any, set[int]] = collections.defaultdict(set)  # By outer layers and stem.
    for _, layers in weights:
        for depth, made_up in enumerate(map(_made_up, layers)):
            if made_up:
                numbers[(*map(id, layers[:depth]), made_up[0])].add(made_up[1])

    def name(layers: list[Any], depth: int) -> str:
        made_up = _made_up(layers[depth])
        if not made_up:
            return str(layers[depth].name)
        rank = sorted(numbers[(*map(id, layers[:depth]), made_up[0])]).index(made_up[1])
        return f"{made_up[0]}{UNNAMED}{rank}"

    seen: collections.Counter[int] = collections.Counter()
    described = []
    for weight, layers in weights:
        names = [name(layers, depth) for depth in range(len(layers))]
        described.append(("/".join([*names, str(seen[id(layers[-1])])]), list(weight.shape)))
        seen[id(layers[-1])] += 1
    return described


def remember(model: Any) -> list[str]:
    """Notes that the model is saved or restored, and gives its labels.

    An export of some of its layers, such as one tower, then knows where checkpoints have them.
    """
    described = describe(model)
    for number, weight in enumerate(dense_weights(model)):
        weight.mxrec_position = Position(described, number)
    return [label for label, _ in described]


def remembered(weight: Any) -> Position | None:
    return getattr(weight, "mxrec_position", None)
