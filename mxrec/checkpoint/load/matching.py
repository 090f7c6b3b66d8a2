"""Which stored table a live one is loaded from, when the model has changed."""

from __future__ import annotations

import dataclasses
import enum
import logging
from typing import Any, Collection, Mapping

from mxrec.config import checks
from mxrec.config.table_spec import check_name
from mxrec.format import keeping
from mxrec.format.folder import Folder
from mxrec.format.manifest import Manifest

_LOG = logging.getLogger("mxrec")

_ADVICE = '; to start it empty, pass missing="empty", and if it had another name, pass rename'


class State(enum.Enum):
    """What a load does with the stored state of a table's optimizer."""

    LOAD = "load"  # It is an error if the table has another kind of optimizer.
    RESET_OTHER_KINDS = "reset other kinds"
    RESET = "reset"


@dataclasses.dataclass(frozen=True)
class Matching:
    """The `missing`, `rename`, `optimizer_state` and `on_overflow` of a load.

    A saver goes on to meet the checkpoints that it has written itself. So the arguments of its
    constructor apply only where a checkpoint does not fit as it is, and those of a call always.

    Attributes:
      missing: what becomes of a table that is absent. It is an `"error"`, starts `"empty"`, or is
        left `"unloaded"`, which makes its next use an error.
      rename: from a table's name to the stored one.
      formerly: the same, but only for checkpoints that lack the table's own name.
      on_overflow: more stored rows than fit are an `"error"`, or a policy of `keeping` picks some.
    """

    missing: str = "error"
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    formerly: Mapping[str, str] = dataclasses.field(default_factory=dict)
    state: State = State.LOAD
    on_overflow: str = "error"

    @classmethod
    def of_saver(
        cls, missing: Any, rename: Any, optimizer_state: Any, on_overflow: Any
    ) -> Matching:
        state = State.RESET_OTHER_KINDS if _state(optimizer_state) is State.RESET else State.LOAD
        return cls(_missing(missing), {}, _names(rename), state, _on_overflow(on_overflow))

    def in_call(
        self, missing: Any, rename: Any, optimizer_state: Any, on_overflow: Any
    ) -> Matching:
        """This one, with those arguments of a call that are not None."""
        return Matching(
            self.missing if missing is None else _missing(missing),
            _names(rename),
            self.formerly,
            self.state if optimizer_state is None else _state(optimizer_state),
            self.on_overflow if on_overflow is None else _on_overflow(on_overflow),
        )

    def arguments(self) -> dict[str, Any]:
        """As JSON, for the ranks to compare."""
        return {
            "missing": self.missing,
            "rename": [self.rename, self.formerly],
            "optimizer_state": self.state.value,
            "on_overflow": self.on_overflow,
        }

    def check_names(self, live: Collection[str]) -> None:
        for name in self.rename.keys() - set(live):
            known = ", ".join(f'"{other}"' for other in live)
            raise ValueError(
                f'rename has the key "{name}", but the tables are {known}; it maps a table\'s '
                "present name to the stored one"
            )

    def stored_name(
        self, name: str, folder: Folder, stored: Manifest, live: Collection[str]
    ) -> str | None:
        """The stored table for the one of this name, or None if there is none and need be none."""
        former = self.formerly.get(name)
        if name in self.rename or (former and name not in stored.tables):
            name = self.rename.get(name) or self.formerly[name]
            folder.table(stored, name)
            return name
        if former in stored.tables and former not in live:
            _LOG.warning(
                '%sthe checkpoint has it under this name too, so it is not given "%s"; to insist, '
                "pass rename to Saver.restore or to EmbeddingTableSaver.load",
                *(checks.about(name), former),
            )
        if name not in stored.tables and self.missing != "error":
            # A misspelt key must not leave its table empty.
            Matching(rename=self.formerly).check_names([*live, *stored.tables])
            _LOG.info("%sit is not in the checkpoint", checks.about(name))
            return None
        folder.table(stored, name, _ADVICE)
        return name


def _missing(value: Any) -> str:
    return checks.choice("missing", value, ("error", "empty"))


def _state(value: Any) -> State:
    return State(checks.choice("optimizer_state", value, ("load", "reset")))


def _on_overflow(value: Any) -> str:
    return checks.choice("on_overflow", value, ("error", *keeping.POLICIES))


def _names(rename: Any) -> dict[str, str]:
    if rename is not None and not isinstance(rename, Mapping):
        raise checks.refuse("rename", "a dict from a table's name to the stored one", rename)
    return {check_name(new): check_name(old) for new, old in (rename or {}).items()}
