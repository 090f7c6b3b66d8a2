"""What one contender is asked to do. The defaults are the reference workload."""

from __future__ import annotations

import dataclasses
from typing import Any

LEARNING_RATE = 0.01
FIRST_ACCUMULATOR = 0.1
INITIAL_VALUE_BOUND = 0.05  # new rows are uniform in plus or minus this
# Floats of optimizer state in a row, by rule.
_STATE = {
    "adam": lambda dim: 2 * dim,
    "adagrad": lambda dim: dim,
    "row-wise adagrad": lambda dim: 1,
    None: lambda dim: 0,
}


@dataclasses.dataclass(frozen=True)
class Case:
    library: str = "mxrec"  # a key of contenders.MODULES
    released: bool = False  # mxrec is the last release, and not this checkout

    # The ids of a step.
    batch: int = 4096
    width: int = 26  # ids per example, on average if ragged
    keys: int = 2_000_000  # ids that a step draws from
    uniform: bool = False  # else Zipf 1.05
    fields: int = 1  # equal parts of the keys, each drawn from on its own
    new_share: float = 0.0  # of a step's distinct ids; at 1 the table starts empty

    # The step.
    dim: int = 16
    rule: str | None = "adam"  # None only reads
    bags: str | None = None  # "dense" or "ragged": sum each example's rows
    fused: bool = True  # else mxrec looks up every id and TensorFlow sums the bags
    unique: bool = True  # whether TFRA is given distinct ids
    click_model: bool = False  # the gradient comes from the Criteo example's network
    whole_model: str | None = None  # a Keras model on "layers", a "collection" or "free" rows

    # The table.
    tables: int = 1  # 1, or one per field
    together: bool = False  # the tables are looked up in one call, `embedding_lookup_many`
    room: float = 1.25  # capacity over keys
    full: bool = False  # fill the spare room with ids that no step asks for
    candidates: int = 0  # ids seen once beforehand, so counted and not admitted
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # for get_embedding_table

    # The process.
    backend: str = "native"
    threads: int = 0
    ranks: int = 1
    servers: int = 0  # if not 0, the table is on that many parameter servers, on loopback
    delay: float = 0  # if not 0, two ranks are on two hosts, this many seconds apart each way
    profiled_cores: int = 0  # if not 0, every task is timed, for a bound on that many cores

    def but(self, **changes: Any) -> Case:
        return dataclasses.replace(self, **changes)

    @property
    def is_model(self) -> bool:
        """Whether a step gives logits, which are checked against another contender's."""
        return self.click_model or self.whole_model is not None

    @property
    def capacity(self) -> int:
        return round(self.keys * self.room)

    @property
    def filled(self) -> int:
        """Rows in the table before the first step."""
        if self.new_share == 1:
            return 0
        return self.capacity if self.full else self.keys

    @property
    def outputs(self) -> int:
        """Rows that a lookup returns."""
        return self.batch if self.bags else self.batch * self.width

    @property
    def stride(self) -> int:
        """A step hands back each row of its output whose index this divides."""
        return self.batch // 8

    @property
    def row_bytes(self) -> int:
        """Bytes of one row's weights and optimizer state."""
        return 4 * (self.dim + _STATE[self.rule](self.dim))

    def floor_bytes(self, distinct: float) -> float:
        """Bytes that any implementation must read or write in a step, with a free index."""
        ids, output = 8 * self.batch * self.width, 4 * self.outputs * self.dim
        if self.rule is None:
            return ids + output + distinct * self.row_bytes
        gradient = output
        return ids + output + gradient + 2 * distinct * self.row_bytes
