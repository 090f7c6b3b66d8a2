"""What a follower and an updatable export say to each other.

Each signature takes the strings `request` and gives the strings `answer`, of one length. So any
predict API can carry them, also one that batches: only a batch's first request is heeded.

A request is little-endian int64 words:

    | action | lines in all | first line | state expected | state left | target | body |

The target is a table's place in the status. The dense weights come after the last table, and are
only ever replaced whole. In format 1, each table has a signature of its own in place of that word.

The server acts only if the target is in the state expected, and answers with the state that it is
in afterwards. Each state has a random version tag. So a sender learns that the server has
restarted, or that another has written, before its next request can do harm.
"""

from __future__ import annotations

import dataclasses
import json
import secrets
from typing import Any, Callable, NamedTuple

import numpy as np
import xxhash

from mxrec.format.manifest import Save
from mxrec.serving.dense_layout import DenseLayout
from mxrec.serving.layouts import Layout

FORMAT = 2
STATUS, UPDATE = "mxrec_status", "mxrec_update"

# The body of PUT is ids and then a line for each, whose first word is HAS_ROW, or REMOVED before
# the default row. That of STAGE is some lines of a table, which SWAP puts in the old one's place.
PUT, STAGE, SWAP = 1, 2, 3
HAS_ROW, REMOVED = 1, 2
STATE_WORDS = 5
HEADER_WORDS = 4 + 2 * STATE_WORDS
# A request that does nothing, as no version tag is negative.
IDLE = b"\xff" * 8 * HEADER_WORDS

# Lookups wait while a PUT is applied, so it is short. In Base64 a STAGE is still under 1 MB, which
# is the least that servers and proxies take by default.
_PUT_BYTES = 1 << 16
_STAGE_BYTES = 1 << 19

# Gives a signature's answer to a request.
Call = Callable[[str, bytes], bytes]


class Overtaken(ConnectionError):
    """The server is not in the state in which the last request left it."""


class State(NamedTuple):
    """A table has the rows of the save `at`, but for some that may be of `toward` already.

    None stands for rows that no save is known to have.
    """

    tag: int
    at: Save | None
    toward: Save | None

    @classmethod
    def first(cls, layout: Layout | DenseLayout, saved_as: str) -> State:
        """Two exports begin in the same state only if the same requests suit both."""
        save = Save.named(saved_as) if saved_as else None
        return cls(xxhash.xxh3_64(describe(layout).encode()).intdigest() >> 1, save, save)

    def words(self) -> list[int]:
        words = [self.tag]
        for save in (self.at, self.toward):
            token = bytes.fromhex(save.token if save else "")
            words += [save.step if save else -1, int.from_bytes(token, "big", signed=True)]
        return words

    @classmethod
    def of_words(cls, words: list[int]) -> State:
        at, toward = (
            Save(step, f"{token % 2**64:016x}") if step >= 0 else None
            for step, token in (words[1:3], words[3:STATE_WORDS])
        )
        return cls(words[0], at, toward)


def describe(layout: Layout | DenseLayout) -> str:
    return json.dumps(dataclasses.asdict(layout))


class Target:
    """A table or the dense weights of a server, as of its last answer.

    Attributes:
      overlaid: how many changes lie over a table as it was last replaced.
    """

    def __init__(self, call: Call, layout: Any, answer: list[int], number: int | None) -> None:
        """`number` is None in format 1."""
        self._call, self.layout = call, layout
        self._signature = f"{UPDATE}_{layout.name}" if number is None else UPDATE
        self._address = [] if number is None else [number]
        self._note(answer)

    def has(self, save: Save) -> bool:
        return self.state.at == self.state.toward == save

    def _note(self, answer: list[int]) -> None:
        self.state, self.overlaid = State.of_words(answer), int(answer[STATE_WORDS])

    def _send(self, header: list[int], at: Save | None, toward: Save | None, *body: Any) -> None:
        wanted = State(secrets.randbits(63), at, toward)
        words = np.array([*header, *self.state.words(), *wanted.words(), *self._address], "<i8")
        request = b"".join(array.tobytes() for array in (words, *body))
        self._note(json.loads(self._call(self._signature, request)))
        if self.state != wanted:
            raise Overtaken("it keeps restarting, or another follower is writing to it")

    def replace(self, lines: np.ndarray, save: Save) -> None:
        """Replaces all that it holds, at once, with its layout's `lines` of a save."""
        step = _STAGE_BYTES // (8 * self.layout.line_words)
        for start in range(0, len(lines), step):
            self._send([STAGE, len(lines), start], self.state.at, None, lines[start : start + step])
        self._send([SWAP, len(lines), 0], save, save)


class ServedTable(Target):
    layout: Layout

    def change(self, ids: np.ndarray, rows: np.ndarray, removed: np.ndarray, save: Save) -> None:
        """Sends the rows that differ between `save` and the saves that the server's table has."""
        layout, at, count = self.layout, self.state.at, len(ids) + len(removed)
        ids, step = np.concatenate([ids, removed]), _PUT_BYTES // (8 * layout.line_words)
        if count:  # A request that is cut short leaves the state as it was, so this goes first.
            self._send([PUT, 0, 0], at, save)
        for start in range(0, count, step):
            some_ids, some_rows = ids[start : start + step], rows[start : start + step]
            lines = np.zeros((len(some_ids), layout.line_words), np.int64)
            lines[: len(some_rows), 0], lines[len(some_rows) :, 0] = HAS_ROW, REMOVED
            filled = np.full((len(lines), layout.dim), layout.default_value, np.float32)
            filled[: len(some_rows)] = some_rows
            for column, values in zip(layout.columns, layout.encode(filled)):
                column.within(lines)[:] = values
            self._send([PUT, len(lines), 0], at, save, some_ids, lines)
        self._send([PUT, 0, 0], save, save)


class Status(NamedTuple):
    """What a server has.

    Attributes:
      dense: its dense weights. Format 1 does not tell of them.
      reads: by table, the counts of its lookups. Format 1 has none.
    """

    tables: list[ServedTable]
    dense: Target | None
    reads: dict[str, dict[str, int]]


def status_of(call: Call) -> Status:
    answer = call(STATUS, b"")
    try:
        status = json.loads(answer)
        if status["format"] in (1, FORMAT):
            is_first = status["format"] == 1
            tables = [
                ServedTable(call, Layout(**layout), words, None if is_first else number)
                for number, (layout, words) in enumerate(status["tables"])
            ]
            if is_first:
                return Status(tables, None, {})
            layout, words = status["dense"]
            dense = Target(call, DenseLayout.from_json(layout), words, len(tables))
            return Status(tables, dense, status["stats"])
    except (ValueError, LookupError, TypeError):
        raise ValueError(f"its status is not that of an export: {answer[:200]!r}") from None
    raise ValueError(
        f"its export has format {status['format']}, and this mxrec follows up to format {FORMAT}; "
        "use the mxrec that made it"
    )
