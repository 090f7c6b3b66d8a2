"""A job in trouble ends, with a non-zero status and the cause. `launch` fails on a hang."""

import os
import re
import signal
import subprocess
import sys
import threading

import pytest

import mxrec
from mxrec.runtime import state
from mxrec.runtime.ranks import mpi_job
from tests.distributed.cases import session, start
from tests.distributed.launch import ENVIRONMENT, launch, run
from tests.driver import Driver
from tests.environment import ROOT, newest_only

pytestmark = newest_only


def stall():
    threading.Event().wait()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_an_error():
    raise KeyError("no such feature")


def interrupt_rank_one(trouble):
    start()
    with session() as sess:
        driver = Driver(sess)
        driver.lookup([0, 1])
        if mxrec.get_rank_id() == 1:
            trouble()
        driver.lookup([0, 1])


@pytest.mark.slow
def test_a_rank_that_dies_ends_the_job():
    job = launch(2, interrupt_rank_one, die, timeout=100)
    assert job.status != 0 and not job.returned
    assert re.search("signal 9|Killed", job.output), job.output


@pytest.mark.slow
def test_a_rank_that_raises_is_named_with_its_error_at_once():
    job = launch(2, interrupt_rank_one, raise_an_error, timeout=100)
    assert job.status != 0 and not job.returned
    assert (
        '<table "item": ids of training lookup #1> failed: '
        "rank 1 has exited on KeyError('no such feature')"
    ) in job.output


def go_separate_ways():
    rank = mxrec.get_rank_id()
    start()
    with session() as sess:
        item, user = Driver(sess, name="item"), Driver(sess, name="user")
        item.lookup([0])
        user.lookup([0])
        if rank == 0:  # Only now, so that a slow start cannot run into it.
            mpi_job.engine(state.current()).set_timeout(3)
        if rank == 2:
            stall()
        (item, user)[rank].lookup([0])


@pytest.mark.slow
def test_a_time_out_names_the_exchange_and_the_missing_ranks():
    job = launch(3, go_separate_ways, timeout=90)
    assert job.status != 0 and not job.returned
    assert (
        'rank 0 gave up on <table "item": ids of training lookup #1> after 3 s (timeout_secs); '
        'missing ranks: 1 (which is in <table "user": ids of training lookup #1>), 2.'
    ) in job.output
    assert '<table "user": ids of training lookup #1> failed: rank 0 gave up' in job.output


JOIN_ON_RANK_ZERO_ONLY = """
import os, sys, threading
if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("PMI_RANK")) != "0":
    threading.Event().wait()
import mxrec
mxrec.init(sys.argv[1])
mxrec.distributed.barrier()
"""


def test_a_rank_that_never_joins_ends_the_job(tmp_path):
    (tmp_path / "job.toml").write_text("[mxrec]\ntimeout_secs = 1")
    job = run(2, "-c", JOIN_ON_RANK_ZERO_ONLY, tmp_path / "job.toml", timeout=100)
    assert job.status != 0
    assert "rank 0 gave up on <starting MPI> after 1 s" in job.output


def test_a_launcher_of_another_library_is_detected():
    # What Open MPI's launcher sets means nothing to MPICH, and the other way round.
    other = "PMI" if "openmpi" in os.environ.get("MXREC_TEST_MPIEXEC", "") else "OMPI_COMM_WORLD"
    process = subprocess.run(
        [sys.executable, "-c", "import mxrec; mxrec.init(); mxrec.distributed.barrier()"],
        cwd=ROOT,
        env={**os.environ, **ENVIRONMENT, f"{other}_RANK": "0", f"{other}_SIZE": "2"},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert process.returncode != 0
    assert re.search("rank 0 of 2, but .* says rank 0 of 1", process.stderr), process.stderr
