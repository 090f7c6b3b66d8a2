import os
import sys
import types

import pytest

import mxrec

_OURS = ("OMPI_COMM_WORLD", "PMI", "MPI_LOCAL", "RANK_", "ASCEND_", "CM_", "cm_")
_OURS += ("SLURM_", "HOROVOD_", "WORLD_SIZE", "MXREC_INDEPENDENT_COPIES")


@pytest.fixture(autouse=True)
def stopped(monkeypatch):
    """Each test starts before `init`, with no launcher's or Ascend's variables."""
    mxrec.shutdown()
    for name in [name for name in os.environ if name.startswith(_OURS)]:
        monkeypatch.delenv(name)
    yield
    mxrec.shutdown()


@pytest.fixture
def init_with(tmp_path):
    """Calls `init` on a file with the given text or bytes, and returns the runtime."""

    def init_with(content):
        path = tmp_path / "job.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        mxrec.init(path)
        return mxrec.runtime.state.current()

    return init_with


@pytest.fixture
def adapter(monkeypatch):
    """Makes Ascend's adapter look installed."""
    monkeypatch.setitem(sys.modules, "npu_device", types.ModuleType("npu_device"))


@pytest.fixture
def rank_three_of_four(monkeypatch):
    """The second rank on the second of two hosts, as Open MPI describes it."""
    for name, value in {"RANK": 3, "SIZE": 4, "LOCAL_RANK": 1, "LOCAL_SIZE": 2}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
