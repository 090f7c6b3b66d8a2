"""Format 1 loads for ever, and is what the manual says it is.

Two ranks wrote `format1/`: the table of `model_after`, whole at step 2 and as deltas at 4 and 6.
It must never be written again.
"""

import io
import json
import re
from pathlib import Path

import numpy as np
import xxhash

from mxrec.checkpoint import read_table
from tests import model
from tests.checkpoint.jobs import CHURN, bits_of, manifest_path, model_after
from tests.environment import ROOT

FORMAT_1 = Path(__file__).parent / "format1"
MANUAL = ROOT / "docs" / "checkpoint-format.md"


def test_a_stored_checkpoint_of_format_1_loads_and_trains_on(new_job):
    job = new_job(initializer=0.5, **CHURN)
    assert job.load(FORMAT_1) == 6
    job.train(7)
    job.assert_holds(model_after(7).contents())
    assert job.stats(*model.COUNTERS) == model_after(7).counters


def test_the_manuals_reader_needs_only_numpy():
    blocks = re.findall(r"```python\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)
    (reader,) = [block for block in blocks if "def read_rows" in block]
    assert set(re.findall(r"^import (\w+)", reader, re.MULTILINE)) == {"json", "numpy"}
    names = {}
    exec(reader, names)
    for step in (2, 4, 6):
        rows = names["read_rows"](FORMAT_1, step, "item")
        assert rows.keys() == model_after(step).rows.keys()
        bits = {key: row.tobytes() for key, row in rows.items()}
        assert bits == bits_of(*read_table(FORMAT_1, "item", step))


def test_a_new_save_is_plain_npy_files_with_the_documented_checksums(native_job, tmp_path):
    job = native_job(**CHURN)
    job.train(1, 2)
    job.save(tmp_path, 2)
    manifest = json.loads(manifest_path(tmp_path, 2).read_text())
    (shard,) = manifest["tables"][0]["shards"]
    assert len(shard["checksums"]) == 9
    for name, checksum in shard["checksums"].items():
        data = (tmp_path / "mxrec-2" / f"{manifest['token']}.0.0.{name}.npy").read_bytes()
        assert xxhash.xxh3_64(data).hexdigest() == checksum
        assert len(np.load(io.BytesIO(data))) == shard["lengths"][name.split(".")[0]]
