import os

import pytest

from mxrec.cli import main
from mxrec.format.offline import erasing
from tests.checkpoint.conftest import (  # noqa: F401
    bucket,
    native_job,
    new_job,
    s3,
    server,
    small_chunks,
)


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(erasing, "GRACE_SECS", 0)
    monkeypatch.setattr(erasing, "POLL_SECS", 0.01)


@pytest.fixture
def run(capsys):
    """Runs a command, which must end with `status`. Gives all that it has printed."""

    def run_command(*arguments, status=0):
        capsys.readouterr()
        ended = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert ended == status, out + err
        return out + err * ("--json" not in arguments)

    return run_command


@pytest.fixture
def erase(run, tmp_path_factory):
    """`erase(folder, ids, ...)` runs `mxrec erase` on the table "item"."""
    path = tmp_path_factory.mktemp("ids") / "ids.txt"

    def erase_ids(folder, ids, *more, table="item", status=0):
        path.write_text("".join(f"{key}\n" for key in ids), encoding="utf-8")
        return run("erase", folder, "--table", table, "--ids", path, *more, status=status)

    return erase_ids
