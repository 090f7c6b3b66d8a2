"""The layer that looks up many features at once."""

from __future__ import annotations

from typing import Any, Mapping
from urllib.parse import quote

from mxrec.compat.keras import versions
from mxrec.compat.keras.versions import keras
from mxrec.config import checks
from mxrec.keras import config, reading
from mxrec.keras.base import TableLayer
from mxrec.keras.top_k import TopK


@versions.registered
class EmbeddingCollection(keras.layers.Layer):
    """Looks up a dict of features, each by its own layer, with few ops and exchanges in all.

    Each result is what the feature's layer gives by itself, with its mask. Features that share a
    table count as one training lookup of it. Files know the layers by their features, so the order
    of the dict does not matter.

    Args:
      layers: for each feature's name, one of mxrec's embedding layers. One may serve several.
      **keywords: Keras's `name`, `trainable` and `dtype`.

    Raises:
      ValueError: `layers` is no such dict. A call raises it if its ids lack a feature.

    >>> from mxrec.keras.layers import Embedding, EmbeddingCollection, SquashedEmbedding
    >>> features = EmbeddingCollection({"user": Embedding(4, 99), "seen": SquashedEmbedding(8, 99)})
    >>> rows = features({"user": np.array([7]), "seen": np.array([[1, 2, 3]])}, training=True)
    >>> {name: tuple(each.shape) for name, each in rows.items()}
    {'seen': (1, 8), 'user': (1, 4)}
    """

    def __init__(self, layers: Mapping[str, TableLayer], **keywords: Any) -> None:
        super().__init__(**{**keywords, "autocast": False})
        self.supports_jit = False
        if not isinstance(layers, Mapping) or not layers:
            raise checks.refuse(f"{self._prefix}layers", "a dict from features to layers", layers)
        for feature, layer in layers.items():
            if not isinstance(feature, str):
                raise checks.refuse(f"{self._prefix}a feature's name", "a string", feature)
            if not isinstance(layer, TableLayer) or isinstance(layer, TopK):
                wanted = "one of mxrec's embedding layers"
                raise checks.refuse(f"{self._prefix}layers[{feature!r}]", wanted, layer)
        # Attributes, as every kind of file stores those by name, and a dict's layers by position.
        self._features = tuple(sorted(layers))
        for feature in self._features:
            setattr(self, _attribute(feature), layers[feature])
        for layer in {id(layer): layer for layer in layers.values()}.values():
            layer.rows.collections += 1
        if not keywords.get("trainable", True):
            self.trainable = False  # Which reaches the layers, now that they are here.

    @property
    def _prefix(self) -> str:
        return f'layer "{self.name}": '

    def __getitem__(self, feature: str) -> TableLayer:
        """A feature's layer."""
        if feature not in self._features:
            raise KeyError(feature)
        return getattr(self, _attribute(feature))

    def build(self, input_shape: Any = None) -> None:
        for feature in self._features:
            self[feature].built = True
        self.built = True

    def _own(self, ids: Any) -> dict[str, Any]:
        """The batch's entries for this layer's features. Its other entries are ignored."""
        if not isinstance(ids, Mapping):
            raise checks.refuse(f"{self._prefix}ids", "a dict from features to ids", ids)
        for feature in self._features:
            if feature not in ids:
                raise ValueError(f"{self._prefix}ids lacks the feature {feature!r}")
        return {feature: ids[feature] for feature in self._features}

    @versions.unconverted
    def call(
        self,
        ids: Any,
        weights: Any = None,
        now: Any = None,
        training: Any = None,
        count: Any = True,
    ) -> Any:
        """Looks up every feature.

        Args:
          ids: for each feature, what its layer takes.
          weights: for any features that are pooled, their weights.
          now: Unix seconds, of which the greatest is the lookup's time. Default: the wall clock.
          training: whether to count, admit and train.
          count: as for a layer's call, or a dict of that for some features.
        """
        ids, weights = self._own(ids), {} if weights is None else weights
        count = count if isinstance(count, Mapping) else dict.fromkeys(ids, count)
        for what, given in (("weights", weights), ("count", count)):
            if not isinstance(given, Mapping) or not set(given) <= set(ids):
                raise checks.refuse(self._prefix + what, f"a dict with keys of {list(ids)}", given)
        # A subclass with a call of its own may look up other ids than it is given.
        joint = [name for name in ids if type(self[name]).call is TableLayer.call]
        features = [
            reading.Feature(self[name], ids[name], weights.get(name), count.get(name, True))
            for name in joint
        ]
        found = dict(zip(joint, reading.read(features, now, training) if joint else ()))
        results = {}
        for name in ids:  # Keras adds a layer's mask and activity loss as it calls the layer.
            given = {"weights": weights.get(name), "now": now}
            if count.get(name, True) is not True:
                given["count"] = count[name]
            given = {"now": reading.Found(found[name])} if name in found else given
            given = {key: value for key, value in given.items() if value is not None}
            results[name] = self[name](ids[name], **given, training=training)
        return results

    def compute_mask(self, ids: Any, previous_mask: Any = None) -> Any:
        return {name: self[name].compute_mask(each, None) for name, each in self._own(ids).items()}

    def compute_output_spec(self, ids: Any, *_: Any, **__: Any) -> Any:
        return {name: self[name].compute_output_spec(each) for name, each in self._own(ids).items()}

    def compute_output_shape(self, input_shape: Any) -> Any:
        shapes = self._own(input_shape)
        return {name: self[name].compute_output_shape(shape) for name, shape in shapes.items()}

    def get_config(self) -> dict[str, Any]:
        """A layer that serves several features is stored for the first, which the others name."""
        first: dict[int, str] = {}
        entries = []
        for feature in self._features:
            owner = first.setdefault(id(self[feature]), feature)
            entries.append(
                [feature, versions.serialize(self[feature]) if owner == feature else owner]
            )
        return {**super().get_config(), "features": entries}

    @classmethod
    def from_config(cls, saved: Mapping[str, Any]) -> EmbeddingCollection:
        arguments = dict(saved)
        layers: dict[str, TableLayer] = {}
        with config.one_copy():
            for feature, layer in arguments.pop("features"):
                is_stored = isinstance(layer, Mapping)
                layers[feature] = (
                    versions.deserialize(dict(layer)) if is_stored else layers.get(layer, layer)
                )
        return cls(layers, **arguments)


def _attribute(feature: str) -> str:
    return "feature_" + quote(feature, safe="")
