"""Runs a function on real ranks, on this machine only.

    def train(folder):                  # At the top level of a module under tests/.
        mxrec.init()
        ...
        return anything_that_pickles

    results = launch(3, train, tmp_path).results()      # One for each rank.

Each launch imports TensorFlow once per rank, so put many cases in one.

The launcher is the `mpiexec` beside this Python (PyPI's MPICH), or the one that MXREC_TEST_MPIEXEC
names. For Debian's Open MPI:

    MXREC_TEST_MPIEXEC=mpiexec.openmpi MPI4PY_LIBMPI=libmpi.so.40 pytest tests/distributed
"""

import dataclasses
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.environment import ROOT

ENVIRONMENT = {
    "TF_CPP_MIN_LOG_LEVEL": "2",
    # Open MPI: as root, with more ranks than cores, through shared memory only.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    # MPICH: likewise.
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo",
    "UCX_TLS": "self,sm",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}


@dataclasses.dataclass
class Job:
    """A job that has ended. `returned` holds the result of each rank that had one."""

    ranks: int
    status: int
    output: str
    returned: dict

    def results(self):
        """Every rank's result, in rank order. Fails with the job's output unless all ended well."""
        assert self.status == 0 and len(self.returned) == self.ranks, self.output
        return [self.returned[rank] for rank in range(self.ranks)]


def mpiexec():
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    name = os.environ.get("MXREC_TEST_MPIEXEC", "mpiexec")
    found = shutil.which(name, path=search)
    assert found, f"{name} is not installed; `pip install mpi4py mpich`"
    return found


def run(ranks, *arguments, timeout=240, env=None, launcher=None):
    """`mpiexec -n RANKS python ARGUMENTS` from the project's root. A hang fails the test.

    `launcher` is a command to use in place of `mpiexec`, whose ranks may be on several hosts.
    """
    env = {**os.environ, **({} if launcher else ENVIRONMENT), **(env or {})}
    command = [*(launcher or [mpiexec()]), "-n", str(ranks), sys.executable, *map(str, arguments)]
    # A file, since a stray child could hold a pipe open.
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            process.terminate()  # The launcher passes it on to the ranks.
            process.wait(30)
        log.seek(0)
        output = log.read().decode(errors="replace")
    assert status is not None, f"still running after {timeout} s:\n{output}"
    return Job(ranks, status, output, {})


def launch(ranks, function, *arguments, **options):
    """Calls `function(*arguments)` on each of `ranks` new processes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps((function, arguments)))
        job = run(ranks, "-m", __name__, folder, **options)
        for path in Path(folder).glob("*.result"):
            job.returned[int(path.stem)] = pickle.loads(path.read_bytes())
    return job


def _main(folder):
    names = "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK"
    rank = next(os.environ[name] for name in names if name in os.environ)
    function, arguments = pickle.loads((folder / "call").read_bytes())
    (folder / f"{rank}.partial").write_bytes(pickle.dumps(function(*arguments)))
    (folder / f"{rank}.partial").rename(folder / f"{rank}.result")


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
