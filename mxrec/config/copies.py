"""Refuses launchers that start copies of a program without MPI, so that each is rank 0 of 1."""

from __future__ import annotations

import json
from typing import Mapping

from mxrec.config import checks, launcher, text

_SWITCH = "MXREC_INDEPENDENT_COPIES"
_ASCEND = "a script that sets RANK_ID and RANK_SIZE"
_MPIEXEC = "`mpiexec -n {0} python ...`"
# For each launcher: the names of a copy's number and of their count, and what to run instead.
_LAUNCHERS = {
    _ASCEND: ("RANK_ID", "RANK_SIZE", _MPIEXEC),
    "horovodrun --gloo": ("HOROVOD_RANK", "HOROVOD_SIZE", _MPIEXEC),
    "torchrun or its like": ("RANK", "WORLD_SIZE", _MPIEXEC),
}
_SRUN = f"`{launcher.SRUN_PMI2} -n {{0}} python ...` (for Open MPI, `{launcher.SRUN_PMIX}`)"


def check(layout: launcher.Layout, environ: Mapping[str, str], sets_device: bool) -> None:
    """Raises `RuntimeError` in one of several copies, unless they are meant to be separate jobs.

    `sets_device` says that `init` is about to choose the NPU, which would be rank 0's for all.
    """
    switch = environ.get(_SWITCH, "").strip() or "0"
    intended = checks.choice(f"the environment variable {_SWITCH}", switch, ("0", "1")) == "1"
    # A cluster may give every step MPI's variables, also one whose only task is another launcher.
    by_mpi = layout.size > 1 or (layout.launcher and not layout.by_srun)
    found = None if by_mpi or _has_parameter_servers(environ) else _find(environ)
    if found is None:
        return
    name, count, command = found
    problem = f"{name} started {count} copies of this program without MPI, so each is rank 0 of 1"
    remedy = f"For one job of {count} ranks, run {command.format(count)}"
    if name == _ASCEND and sets_device:
        raise RuntimeError(
            f"{problem}, and all would take the same device. {remedy}. For separate jobs, give "
            "each its own ASCEND_DEVICE_ID and a config with neither use_ranktable nor "
            "[mxrec.cm-node-info]"
        )
    if not intended:
        raise RuntimeError(
            f"{problem} and would train alone. {remedy}. For separate jobs, set {_SWITCH}=1. "
            "Set it in a cluster with parameter servers too, unless TF_CONFIG has those"
        )


def _has_parameter_servers(environ: Mapping[str, str]) -> bool:
    """The tasks of such a cluster are one job, whatever has started them."""
    try:
        return bool(json.loads(environ["TF_CONFIG"])["cluster"]["ps"])
    except (KeyError, TypeError, ValueError):
        return False


def _find(environ: Mapping[str, str]) -> tuple[str, int, str] | None:
    for name, (number_name, count_name, command) in _LAUNCHERS.items():
        count = text.as_integer(environ.get(count_name))
        if number_name in environ and isinstance(count, int) and count > 1:
            return name, count, command
    tasks = launcher.step_size(environ)
    return ("srun", tasks, _SRUN) if tasks > 1 else None
