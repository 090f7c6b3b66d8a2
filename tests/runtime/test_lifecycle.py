import logging
import os

import pytest

import mxrec
from mxrec.runtime import cores, state


def place():
    return mxrec.get_rank_id(), mxrec.get_rank_size(), mxrec.get_local_rank_size()


def test_the_runtime_exists_between_init_and_shutdown():
    mxrec.init()
    assert state.current().backend == "native"
    with pytest.raises(RuntimeError, match="already started"):
        mxrec.init()
    assert state.is_started()
    mxrec.shutdown()
    with pytest.raises(RuntimeError, match=r"mxrec\.init\(\)"):
        state.current()


def test_shutdown_finishes_pending_work_first_and_stops_even_if_that_fails(monkeypatch):
    def finish():
        raise OSError(f"failed on rank {state.current().rank}")

    monkeypatch.setattr(state, "before_shutdown", [finish])
    mxrec.init()
    with pytest.raises(OSError, match="failed on rank 0"):
        mxrec.shutdown()
    assert not state.is_started()


def test_a_failed_init_changes_nothing_and_can_be_retried(init_with, monkeypatch):
    monkeypatch.setenv("RANK_TABLE_FILE", "absent.json")
    logger = logging.getLogger("mxrec")
    before = dict(os.environ), logger.level, list(logger.handlers)
    with pytest.raises(ValueError, match="absent.json"):
        init_with("[mxrec]\nlog_level = 'ERROR'\nuse_ranktable = true")
    assert (dict(os.environ), logger.level, logger.handlers) == before
    assert init_with("[mxrec]\nlog_level = 'ERROR'\nthreads = 3").threads == 3
    assert logger.level == logging.ERROR
    mxrec.shutdown()
    assert (dict(os.environ), logger.level, logger.handlers) == before


def test_messages_are_printed_only_where_the_program_has_no_handler(capsys, monkeypatch):
    mxrec.init()
    assert "rank 0 of 1" not in capsys.readouterr().err  # pytest has a handler.
    mxrec.shutdown()
    with monkeypatch.context() as patch:
        patch.setattr(logging.root, "handlers", [])
        mxrec.init()
    assert capsys.readouterr().err.count("rank 0 of 1") == 1


def test_auto_is_the_device_back_end_where_the_adapter_is_installed(init_with, adapter):
    assert init_with("[mxrec]").backend == "device"
    mxrec.shutdown()
    assert init_with("[mxrec]\nbackend = 'native'").backend == "native"


def test_without_a_launcher_there_is_one_rank():
    assert place() == (0, 1, 1)
    assert mxrec.version() == mxrec.__version__


def test_open_mpi_gives_the_layout_before_init(rank_three_of_four):
    assert place() == (3, 4, 2)


def test_mpich_gives_the_layout_before_init(monkeypatch):
    for name, value in {
        "PMI_RANK": 4,
        "PMI_SIZE": 6,
        "MPI_LOCALRANKID": 1,
        "MPI_LOCALNRANKS": 3,
    }.items():
        monkeypatch.setenv(name, str(value))
    assert place() == (4, 6, 3)


@pytest.mark.parametrize(
    ("variables", "error", "message"),
    [
        ({"PMI_RANK": "2", "PMI_SIZE": "2"}, ValueError, "PMI_RANK must be .*got 2"),
        ({"PMI_RANK": "0", "PMI_SIZE": "two"}, ValueError, "PMI_SIZE must be .*two"),
        ({"OMPI_COMM_WORLD_RANK": "0"}, ValueError, "OMPI_COMM_WORLD_SIZE must be"),
        ({"PMIX_RANK": "1"}, RuntimeError, "each would train alone"),
    ],
)
def test_a_layout_that_makes_no_sense_is_refused(monkeypatch, variables, error, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(error, match=message):
        mxrec.init()


V2 = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/step/cpu.max": "max 100000\n"}
V1 = {
    "proc/self/cgroup": "5:memory:/x\n3:cpu,cpuacct:/docker/x\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize(
    ("own", "local_size", "files", "expected"),
    [
        (16, 1, {}, 16),
        (16, 3, V2, 5),
        (16, 32, {}, 1),
        (4, 4, {}, 4),  # Bound by the launcher to a quarter of the cores.
        (8, 4, {}, 4),  # Bound to a socket, with another rank.
        (16, 2, {**V2, "sys/fs/cgroup/job/cpu.max": "600000 100000\n"}, 3),
        (16, 1, {**V1, "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "150000\n"}, 2),
        (16, 1, {**V1, "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1\n"}, 16),
    ],
)
def test_a_rank_gets_its_share_of_16_cores(tmp_path, monkeypatch, own, local_size, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16 if pid else own)))
    monkeypatch.setattr(os, "getppid", lambda: 100)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert cores.share(local_size, tmp_path) == expected
