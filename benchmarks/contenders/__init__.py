"""One module per library. A worker imports only those that its environment has."""

from __future__ import annotations

import importlib
from typing import Any, Callable

import numpy as np

from benchmarks.case import Case
from benchmarks.inputs import Batch

MODULES = {
    "mxrec": "mxrec_session.MxrecSession",
    "mxrec-keras": "mxrec_keras.MxrecKeras",
    "stock": "stock.Stock",
    "tfra": "tfra.Tfra",
    "fbgemm": "fbgemm.Fbgemm",
}
WHOLE_MODELS = {
    "mxrec": "whole_model.WholeModel",
    "stock": "whole_model.WholeModel",
    "tfra": "tfra_model.TfraModel",
}


class Contender:
    """A filled table and a step over it, built from a `Case`."""

    def prepare(self, batch: Batch) -> Any:
        """Puts a batch in the form that suits the library best. Not timed."""
        raise NotImplementedError

    def step(self, prepared: Any) -> np.ndarray:
        """Looks up, then updates; returns every `case.stride`-th row of the lookup's output."""
        raise NotImplementedError

    def counters(self) -> dict[str, float]:
        """Running totals, whose growth over the timed steps is reported."""
        return {}

    def versions(self) -> dict[str, str]:
        raise NotImplementedError

    def close(self) -> None:
        """Frees what dropping the object would not."""


def find(case: Case) -> Callable[[Case], Contender]:
    module, name = (WHOLE_MODELS if case.whole_model else MODULES)[case.library].split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
