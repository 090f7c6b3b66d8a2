"""The workloads that compare mxrec with its last release, and with a model without tables."""

from __future__ import annotations

import numpy as np

from benchmarks.case import Case
from benchmarks.track import Track

LAST = "the last release"


def _beside_the_release(
    track: Track, title: str, case: Case, target: float | None, steps: int = 10
) -> None:
    cases = {"mxrec": case, LAST: case.but(released=True)}
    track.race(title, cases, steps, precise=[("mxrec", LAST)])
    track.speed("mxrec", LAST, target)


def release(track: Track) -> None:
    """The reference step, its lookup alone and a small step, beside the last release's."""
    for dim in track.dims:
        case = track.reference.but(dim=dim)
        _beside_the_release(track, f"dim {dim}", case, 1.4 if dim == 16 else 1.25)
        _beside_the_release(track, f"dim {dim}, read-only", case.but(rule=None), 1.3)
    small = track.reference.but(batch=256, width=1)
    _beside_the_release(track, "dim 16, 256 ids", small, None, 200)


def whole_model(track: Track) -> None:
    """A Keras model of 26 Zipf features of 16 floats, two dense layers and Adagrad."""
    for batch in (64,) if track.toy else (256, 4096):
        fields = 2 if track.toy else 26
        layers = track.reference.but(
            batch=batch, width=fields, fields=fields, rule="adagrad", whole_model="layers"
        )
        cases = {
            "layers": layers,
            "collection": layers.but(whole_model="collection"),
            "free rows": layers.but(library="stock", whole_model="free"),
            "stock embeddings": layers.but(library="stock"),
            "TFRA": layers.but(library="tfra"),
            LAST: layers.but(released=True),
        }
        rivals = ["stock embeddings", "TFRA", LAST]
        pairs = [("collection", "free rows"), *(("layers", b) for b in ["free rows", *rivals])]
        track.race(f"batch {batch}", cases, 15 if batch < 1000 else 4, precise=pairs)
        first, _, trained = np.array(track.entrants["stock embeddings"].built[0]["samples"])
        for name in track.entrants.keys() - {"free rows"}:
            logits = track.entrants[name].built[0]["samples"][-1]
            tolerance = np.abs(trained - first).max() / 100
            np.testing.assert_allclose(logits, trained, 0, tolerance, err_msg=f"{name} differs")
        track.cost("layers", "free rows", 1.2)
        track.cost("collection", "free rows", 1.15)
        for rival in rivals:
            track.speed("layers", rival)
