"""Gives rows another width: fewer numbers by their principal components, more by new columns."""

from __future__ import annotations

from typing import Any, Callable, Mapping

import numpy as np
import xxhash

from mxrec.config import checks
from mxrec.io import overlap, progress

# New columns of zeros would never train where two tables' rows are multiplied.
_NEW_COLUMN_SCALE = 0.01

Mapper = Callable[[np.ndarray], np.ndarray]


def second_moments(name: str, rows: Any, dim: int) -> np.ndarray:
    """The mean of `rowᵀ·row`, over rows that have the `count` and `chunks` of `Merged`."""
    total = np.zeros((dim, dim))
    with progress.bar(f"reading {name}", rows.count, unit=" rows") as advance:

        def add(chunk: dict[str, np.ndarray]) -> None:
            values = chunk["values"].astype(np.float64)
            is_finite = np.isfinite(values).all(axis=1)
            if not is_finite.all():
                raise ValueError(
                    f"{checks.about(name)}the row of the id {chunk['ids'][~is_finite][0]} holds "
                    "NaN or infinity, so it cannot be given another width; erase that id first"
                )
            np.add(total, values.T @ values, out=total)
            advance(len(values))

        overlap.read_ahead(rows.chunks(["ids", "values"]), add)
    return total / max(rows.count, 1)


def principal_axes(moments: Mapping[str, np.ndarray], dim: int) -> np.ndarray:
    """The `[old, dim]` matrix that best keeps the inner products within and between some tables.

    Rows are not centred, as that would change their inner products. Each table counts alike.
    """
    shared = np.sum([each / (np.trace(each) or 1) for each in moments.values()], axis=0)
    axes = np.linalg.eigh(shared)[1][:, ::-1][:, :dim]
    # An axis has no sign of its own, so this makes the result the same everywhere.
    return axes * np.sign(axes[np.abs(axes).argmax(axis=0), np.arange(dim)])


def share_kept(moments: np.ndarray, axes: np.ndarray) -> float:
    """Of the rows' sum of squares."""
    total = float(np.trace(moments))
    return float(np.trace(axes.T @ moments @ axes)) / total if total else 1.0


def narrowing(axes: np.ndarray) -> Mapper:
    return lambda values: (values @ axes).astype(np.float32)


def widening(name: str, moments: np.ndarray, dim: int) -> Mapper:
    """New columns are small beside the old ones, and random by a seed that the name gives."""
    random = np.random.RandomState(xxhash.xxh32(name.encode()).intdigest())
    scale = _NEW_COLUMN_SCALE * np.sqrt(np.trace(moments) / len(moments))

    def widen(values: np.ndarray) -> np.ndarray:
        more = random.normal(0, scale, (len(values), dim - values.shape[1]))
        return np.hstack([values, more.astype(np.float32)])

    return widen
