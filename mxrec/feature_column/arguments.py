"""What a column knows of its table before a layer uses it."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any, Mapping

from mxrec.config import checks
from mxrec.config.table_spec import CONFIGURABLE, check_name
from mxrec.embedding.table import proxies
from mxrec.embedding.table.arguments import check_configured
from mxrec.embedding.table.registry import configured_arguments

_KEYWORDS = (*CONFIGURABLE, "name", "weights", "regularizer")
_WEIGHTS = "weights=tf.train.load_variable(CHECKPOINT, NAME)"
_INSTEAD_OF_STOCK = {
    "ckpt_to_load_from": _WEIGHTS,
    "tensor_name_in_ckpt": _WEIGHTS,
    "use_safe_embedding_lookup": "nothing, as every lookup is safe",
}
# None stands for the default, as it does in TensorFlow's columns.
_OPTIONAL = ("initializer", "device_vocabulary_size", "name", "weights", "regularizer")

_groups = itertools.count()


def about(column_name: str) -> str:
    """How every message about a column begins."""
    return f'column "{column_name}": '


@dataclasses.dataclass(eq=False)
class TableArguments:
    """The checked arguments of a column's table. Columns that share a table have the same object.

    Attributes:
      given: those of `get_embedding_table`, but for the name.
      name: None if the table is named after the place where it is used.
      group: for columns that share a table, a number that other groups do not have.
      eager_table: the table that they share in Keras, once a layer has made it.
    """

    given: dict[str, Any]
    name: str | None = None
    group: int | None = None
    eager_table: Any = None

    @classmethod
    def checked(
        cls, column_name: str, keywords: Mapping[str, Any], is_shared: bool = False
    ) -> TableArguments:
        prefix = about(column_name)
        for key in keywords:
            if key in _INSTEAD_OF_STOCK:
                raise ValueError(f"{prefix}in place of {key}, pass {_INSTEAD_OF_STOCK[key]}")
            checks.choice(f"{prefix}a table argument", key, _KEYWORDS)
        given = {key: v for key, v in keywords.items() if v is not None or key not in _OPTIONAL}
        name = check_name(given.pop("name")) if "name" in given else None
        if not callable(given.get("regularizer", callable)):
            raise checks.refuse(f"{prefix}regularizer", "a callable or None", given["regularizer"])
        plain = {key: value for key, value in given.items() if key in CONFIGURABLE}
        given.update(check_configured(name or proxies.table_name(column_name), plain))
        return cls(given, name, next(_groups) if is_shared else None)

    def resolved(self, name: str, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """For the table of this name. The config file comes before `defaults`."""
        return {**defaults, **configured_arguments(name, self.given)}
