"""The launchers of the cluster that `start` makes."""

import shutil

from tests.distributed.launch import mpiexec

MPICH = {"TF_CPP_MIN_LOG_LEVEL": "2"}
OPEN_MPI = {**MPICH, "MPI4PY_LIBMPI": "libmpi.so.40"}


def srun(*options):
    return ["srun", "--nodes=2", *options]


def hydra():
    return [mpiexec(), "-launcher", "rsh", "-launcher-exec", shutil.which("on"), "-hosts", "a,b"]
