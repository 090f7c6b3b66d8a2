"""What lower tiers, bfloat16 rows and memory that follows use cost, beside a flat table."""

from __future__ import annotations

import contextlib
import itertools
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Iterator

import numpy as np
import tensorflow.compat.v1 as tf

import mxrec
from benchmarks import disk, inputs, machine
from benchmarks.case import Case
from benchmarks.figures import Figure

_ROOT = Path(__file__).resolve().parent.parent
_DIM = 64
_ROW_BYTES = 3 * 4 * _DIM  # With Adam's two moments.


class _Ids:
    """Zipf batches over `keys` ids, for some rounds of `steps` steps and one to warm up."""

    def __init__(self, keys: int, toy: bool, steps: int = 20) -> None:
        self.case = Case(keys=keys, dim=_DIM).but(**{"batch": 4, "width": 2} if toy else {})
        self.rounds, self.steps = (1, 2) if toy else (5, steps)
        drawn = itertools.islice(inputs.batches(self.case), (self.rounds + 1) * self.steps)
        self.batches = inputs.aligned(np.array([inputs.ids_of(batch.numbers) for batch in drawn]))
        self.gradient = inputs.aligned(inputs.gradient(self.case))

    def rarest_first(self) -> Iterator[np.ndarray]:
        """All ids, in an order that leaves the common ones in the top tier, as training would."""
        size, keys = min(self.case.keys // 10, 100_000), self.case.keys
        for end in range(keys, 0, -size):
            yield inputs.ids_of(np.arange(max(end - size, 0), end) * inputs._PRIME % keys)


class _Job:
    """A filled table that Adam trains, in a session of its own."""

    def __init__(
        self, stack: contextlib.ExitStack, ids: _Ids, size: int, ahead: bool = False, **options: Any
    ) -> None:
        self._steps = ids.steps
        with tf.Graph().as_default():
            self._sess = stack.enter_context(contextlib.closing(tf.Session()))
            table = mxrec.get_embedding_table("item", _DIM, size, **options)
            optimizer, fed = mxrec.AdamOptimizer(), tf.placeholder(tf.int64, [None])
            fill = optimizer.minimize(tf.reduce_sum(mxrec.embedding_lookup(table, fed)))

            batches = tf.placeholder(tf.int64, ids.batches.shape)
            dataset = tf.data.Dataset.from_tensor_slices({"ids": batches}).repeat()
            if ahead:
                dataset = mxrec.look_ahead(dataset, {"ids": table})
            iterator = tf.data.make_initializable_iterator(dataset)
            rows = mxrec.embedding_lookup(table, iterator.get_next()["ids"])
            embedding = mxrec.get_sparse_embedding()[-1]
            given = tf.placeholder(tf.float32, ids.gradient.shape)
            gradient = tf.Variable(given, use_resource=True)
            (gradient,) = tf.gradients(rows, embedding, gradient.read_value())
            self._step = tf.group(rows, optimizer.apply_gradients([(gradient, embedding)]))
            self._stats = table.stats()
            initializers = [mxrec.get_init_hashtable_op(), tf.global_variables_initializer()]
        self._sess.run(initializers, {given: ids.gradient})
        for batch in ids.rarest_first():
            self._sess.run(fill, {fed: batch})
        self._sess.run(iterator.initializer, {batches: ids.batches})
        self.seconds()

    def seconds(self) -> float:
        """Of a step, on average over a round."""
        start = time.perf_counter()
        for _ in range(self._steps):
            self._sess.run(self._step)
        return (time.perf_counter() - start) / self._steps

    def stat(self, name: str) -> int:
        return int(self._sess.run(self._stats)[name])


def _over(one: _Job, other: _Job, ids: _Ids) -> list[float]:
    return [one.seconds() / other.seconds() for _ in range(ids.rounds)]


def on_disk(scratch: Path, toy: bool) -> list[Figure]:
    """15 GB of rows and Adam's state, a tenth in memory and the rest on a disk, with look-ahead."""
    mxrec.init()
    keys = 2000 if toy else 20_000_000
    ids, random = _Ids(keys, toy, steps=16), np.random.default_rng(0)
    before = machine.resident_bytes()
    machine.reset_peak()
    with contextlib.ExitStack() as stack:
        tiers = {"ssd_vocabulary_size": keys - keys // 10, "ssd_data_path": scratch}
        job = _Job(stack, ids, keys // 10, ahead=True, **tiers)
        steps, misses, alone = [], [], []
        for _ in range(ids.rounds):
            # Asking waits for the plans under way, so a round pays for all of its own.
            fetched, start = job.stat("ssd_hits"), time.perf_counter()
            job.seconds()
            count = job.stat("ssd_hits") - fetched
            steps.append((time.perf_counter() - start) / ids.steps)
            misses.append(count / ids.steps)
            places = random.integers(0, keys - keys // 10, (ids.steps, max(count // ids.steps, 1)))
            offsets = np.sort(places).ravel() * _ROW_BYTES
            alone.append(disk.read_seconds(disk.open_file_in(scratch), offsets, _ROW_BYTES))
        grown = (machine.peak_bytes() - before) / 1e9
    case, ratios = f"{keys:,} rows", np.divide(steps, alone) * ids.steps
    return [
        Figure(case, "step, over reading its misses alone", list(ratios), "×", at_most=1.5),
        Figure(case, "step", [1e3 * each for each in steps], " ms"),
        Figure(case, "rows fetched in a step", misses, ""),
        Figure(case, "growth of resident memory, at its peak", [grown], " GB", at_most=3),
    ]


def in_memory(scratch: Path, toy: bool) -> list[Figure]:
    """An idle disk tier, bfloat16 and preallocate=False, each over a flat table of float32."""
    mxrec.init()
    keys = 500 if toy else 1_000_000
    ids, figures = _Ids(keys, toy, steps=10), []
    with contextlib.ExitStack() as stack:

        def weighed(size: int, **options: Any) -> tuple[_Job, int]:
            before = machine.resident_bytes()
            job = _Job(stack, ids, size, **options)
            return job, max(machine.resident_bytes() - before, 1)

        flat = _Job(stack, ids, keys)  # The first also takes the process's buffers.
        fitted_bytes = weighed(keys)[1]
        case = "all hits in the top tier"
        tiers = {"ssd_vocabulary_size": keys // 10, "ssd_data_path": scratch}
        tiered = _Job(stack, ids, keys - keys // 10, **tiers)
        for _ in range(3 * (ids.rounds + 1)):  # Until only rows that no batch has are below.
            tiered.seconds()
        fetched = tiered.stat("ssd_hits")
        figures += [Figure(case, "step", _over(tiered, flat, ids), "×", at_most=1.15)]
        missed = (tiered.stat("ssd_hits") - fetched) / (ids.rounds * ids.steps)
        figures += [Figure(case, "rows fetched in a step even so", [missed], "")]

        case, half = "bfloat16", _Job(stack, ids, keys, storage_dtype="bfloat16")
        share = half.stat("bytes") / flat.stat("bytes")
        figures += [Figure(case, "bytes a row", [share], "×", at_most=0.55)]
        figures += [Figure(case, "speed", _over(flat, half, ids), "×", at_least=1.25)]

        case = f"{keys:,} rows in a size of 10^9"
        growing, grown_bytes = weighed(10**9, preallocate=False)
        figures += [Figure(case, "resident memory", [grown_bytes / fitted_bytes], "×", at_most=2)]
        figures += [Figure(case, "step", _over(growing, flat, ids), "×", at_most=1.2)]
    if not toy:
        gap = abs(_demo_rmse(scratch, "bfloat16") - _demo_rmse(scratch, "float32"))
        figures += [Figure("bfloat16", "change of the demo's RMSE", [gap], "", at_most=0.003)]
    return figures


def _demo_rmse(scratch: Path, dtype: str) -> float:
    text = (_ROOT / "configs" / "movielens.toml").read_text()
    text = re.sub(r"(?m)^\[mxrec\.tables\..*$", rf'\g<0>\nstorage_dtype = "{dtype}"', text)
    config = scratch / f"{dtype}.toml"
    config.write_text(text.replace("build/movielens", str(scratch / dtype)))
    command = [sys.executable, str(_ROOT / "examples" / "movielens.py"), str(config)]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(re.findall(r"this model +(\S+)", printed)[0])


def behind_a_device(scratch: Path, toy: bool) -> list[Figure]:
    """A tenth of the rows on the device and the rest on the host, over all on the device."""
    config = scratch / "device.toml"
    config.write_text('[mxrec]\nbackend = "device"\n')
    mxrec.init(config)
    keys = 2000 if toy else 2_000_000
    ids = _Ids(keys, toy)
    with contextlib.ExitStack() as stack:
        whole = _Job(stack, ids, keys, ahead=True)
        tenth = _Job(stack, ids, keys // 10, ahead=True, host_vocabulary_size=keys - keys // 10)
        ratios = _over(tenth, whole, ids)
    return [Figure(f"{keys:,} rows, with look-ahead", "step", ratios, "×", at_most=1.5)]
