"""The workloads and their targets. Each docstring is the workload's caption in the results."""

from __future__ import annotations

import ast
import tempfile
from pathlib import Path
from typing import Callable

import numpy as np

from benchmarks import machine
from benchmarks.case import Case
from benchmarks.release import release, whole_model
from benchmarks.track import Track

STOCK = "stock TensorFlow"
_OVER_TFRA_WITH_AVX512 = 18
_BOUND_CORES = 16
_ADMISSION = {"min_used_times": 2, "max_cold_secs": 86_400}


def _beside_peers(
    track: Track,
    title: str,
    case: Case,
    stock: float | None = None,
    tfra: float | None = None,
    floor: float | None = None,
) -> None:
    peers = {STOCK: case.but(library="stock"), "TFRA": case.but(library="tfra")}
    track.race(title, {"mxrec": case, **peers}, floor=floor)
    if tfra and "avx512" in track.versions["mxrec"]:
        tfra = _OVER_TFRA_WITH_AVX512
    track.speed("mxrec", STOCK, stock)
    track.speed("mxrec", "TFRA", tfra)


def _each_dim(track: Track, **changes: object) -> list[tuple[str, Case]]:
    return [(f"dim {dim}", track.reference.but(dim=dim, **changes)) for dim in track.dims]


def reference(track: Track) -> None:
    """A lookup and one Adam step."""
    for title, case in _each_dim(track):
        _beside_peers(track, title, case, stock=5, tfra=15, floor=4.5 if case.dim == 16 else 3)
        track.record("distinct ids in a step", track.entrants["mxrec"].built[0]["distinct"], "")


def uniform(track: Track) -> None:
    """Uniform ids, so that nearly all of a step's are distinct."""
    for title, case in _each_dim(track, uniform=True):
        _beside_peers(track, title, case)


def wide(track: Track) -> None:
    """Rows of 128 floats."""
    _beside_peers(track, "dim 128", track.reference.but(dim=128))


def adagrad(track: Track) -> None:
    """Each example's 26 rows are summed, as FBGEMM pools them."""
    for rule in ("Adagrad", "row-wise Adagrad"):
        for title, case in _each_dim(track, rule=rule.lower(), bags="dense"):
            track.race(f"{rule}, {title}", {"mxrec": case, "FBGEMM": case.but(library="fbgemm")})
            track.speed("mxrec", "FBGEMM", 1)


def pooled(track: Track) -> None:
    """Summed bags of 1 to 99 ids, with Adagrad. "Unfused" is a plain lookup and a segment sum."""
    case = track.reference.but(dim=64, width=50, bags="ragged", rule="adagrad")
    others = {"unfused": case.but(fused=False), STOCK: case.but(library="stock")}
    track.race("dim 64", {"mxrec": case, **others})
    track.speed("mxrec", "unfused", 2)
    track.speed("mxrec", STOCK, 4)


def read_only(track: Track) -> None:
    """A lookup alone. TFRA runs with and without `tf.unique`, since either can be the faster."""
    for title, case in _each_dim(track, rule=None):
        tfra = case.but(library="tfra")
        track.race(title, {"mxrec": case, "TFRA": tfra.but(unique=False), "TFRA, unique": tfra})
        track.speed("mxrec", "TFRA", 6)
        track.speed("mxrec", "TFRA, unique", 6)


def new_ids(track: Track) -> None:
    """The table starts empty, and no id comes in two steps."""
    for title, case in _each_dim(track, new_share=1, room=1.5, options={"on_full": "error"}):
        # More rounds would fill the table.
        track.race(title, {"mxrec": case, "TFRA": case.but(library="tfra")}, rounds=7)
        track.speed("mxrec", "TFRA", 6)


def admission(track: Track) -> None:
    """With `min_used_times` and `max_cold_secs` set."""
    for title, case in _each_dim(track):
        track.race(title, {"plain": case, "admission": case.but(options=_ADMISSION)})
        track.cost("admission", "plain", 1.2)


def full(track: Track) -> None:
    """One capacity: half full; full; and full under "lru", with a tenth of distinct ids new."""
    for title, half in _each_dim(track, room=2):
        lru = half.but(full=True, new_share=0.1, options={"on_full": "lru"})
        full = half.but(full=True, options={"on_full": "default"})
        track.race(title, {"half full": half, "full": full, "lru": lru})
        track.cost("full", "half full", 1.2)
        track.cost("lru", "half full", 1.6)
        entrant = track.entrants["lru"]
        share = entrant.per_step("admitted") / entrant.built[0]["distinct"]
        track.record("lru: distinct ids that took another's slot", 100 * share, "%")


def tables(track: Track) -> None:
    """26 fields, each with its own Zipf ids: in a table each, and all in one."""
    for title, case in _each_dim(track, fields=26):
        track.race(title, {"one table": case, "26 tables": case.but(tables=26)})
        track.cost("26 tables", "one table", 1.5)


def small_tables(track: Track) -> None:
    """26 fields of 256 ids: in one table, and in 26 by `embedding_lookup_many` and one by one."""
    for title, case in _each_dim(track, fields=26, batch=256):
        apart = case.but(tables=26)
        cases = {"one table": case, "together": apart.but(together=True), "one by one": apart}
        track.race(title, cases, steps=30, precise=[("together", "one by one")])
        track.cost("together", "one table", 1.3)
        track.speed("together", "one by one", 1.2)


def small_batch(track: Track) -> None:
    """256 ids a step."""
    for title, case in _each_dim(track, batch=256, width=1):
        track.race(title, {"mxrec": case, STOCK: case.but(library="stock")}, steps=200)
        track.speed("mxrec", STOCK, 1)


def large(track: Track) -> None:
    """Ten times the ids, and ten times the rows."""
    case = track.reference
    track.race("dim 16", {"reference": case, "ten times": case.but(keys=10 * case.keys)})
    track.cost("ten times", "reference", 1.5)
    for name, entrant in track.entrants.items():
        track.record(f"{name}: distinct ids in a step", entrant.built[0]["distinct"], "")


def threads(track: Track) -> None:
    """Scaling with `threads`, in powers of two up to all of the machine's cores."""
    most = max(machine.cores(), 2)
    counts = sorted({most, *(2**power for power in range(1, most.bit_length()))})
    for title, case in _each_dim(track):
        several = {f"{count} threads": case.but(threads=count) for count in counts}
        cases = {**several, "one thread": case.but(threads=1)}
        track.race(title, cases, precise=[("2 threads", "one thread")])
        for name, each in several.items():
            track.speed(name, "one thread", 1.7 if each.threads == 2 else None)


def many_cores(track: Track) -> None:
    """A bound, not a measurement: from tasks timed on one thread, under "lru", a tenth new."""
    changes = {"room": 2, "full": True, "new_share": 0.1, "options": {"on_full": "lru"}}
    for title, case in _each_dim(track, threads=1, profiled_cores=_BOUND_CORES, **changes):
        track.race(title, {"one thread": case})
        per_step = track.entrants["one thread"].per_step
        work = per_step("kernels")
        serial = work - per_step("regions")
        track.record("work in the kernels", work * 1e3, " ms")
        track.record("serial share of that", 100 * serial / work, "%")
        track.record("longest chain of tasks", (serial + per_step("longest_tasks")) * 1e3, " ms")
        bound = work / (serial + per_step("least_regions"))
        track.record(f"bound on their speed-up on {_BOUND_CORES} cores", bound, "×", at_least=12)


def ranks(track: Track) -> None:
    """One table over MPI. Each rank has one thread and a whole batch of its own."""
    for title, case in _each_dim(track, threads=1):
        track.race(title, {"one rank": case, "two ranks": case.but(ranks=2)})
        track.speed("two ranks", "one rank", 1.55)
    uses_mpi = track.entrants["one rank"].built[0]["uses_mpi"]
    track.record("one rank: MPI libraries loaded", uses_mpi, "", at_most=0)
    case = _for_memory(track).but(threads=1, room=1.25)
    taken = _memory(track, {"one rank": case, "two ranks": case.but(ranks=2)})
    share = taken["two ranks"] / (taken["one rank"] / 2)
    track.record("two ranks: the larger one's memory over its share", share, "×", at_most=1.1)


def distant_ranks(track: Track) -> None:
    """26 tables of 256 ids on two hosts, with 200 µs of delay each way. It needs root."""
    apart = track.reference.but(fields=26, batch=256, tables=26, threads=1, ranks=2, delay=200e-6)
    track.race("dim 16", {"together": apart.but(together=True), "one by one": apart}, steps=50)
    track.speed("together", "one by one", 1)
    trips = track.entrants["together"].remote.call("round_trips", 5 if track.toy else 200)[0]
    track.record("a byte's round trip in MPI", np.array(trips[1:]) * 1e6, " µs", at_least=400)


def parameter_servers(track: Track) -> None:
    """The reference step of one worker, with the table on two parameter servers on loopback."""
    case = track.reference.but(servers=2, threads=1)
    track.race("dim 16", {"mxrec": case, "TFRA": case.but(library="tfra")})
    track.speed("mxrec", "TFRA", 3)


def device(track: Track) -> None:
    """The device back end, with its rows on the CPU and no plans."""
    for title, case in _each_dim(track, backend="device"):
        cases = {"device": case, STOCK: case.but(library="stock")}
        if case.dim == 16:  # at dim 64 it would take 19 GB
            cases["ten times the capacity"] = case.but(room=10 * case.room)
        track.race(title, cases)
        track.cost("device", STOCK, 1.1)
        if case.dim == 16:
            track.cost("ten times the capacity", "device", 1.3)


def keras(track: Track) -> None:
    """A Keras model of one `Embedding`, trained by a tape in `tf.function`."""
    for title, case in _each_dim(track):
        track.race(title, {"session": case, "Keras": case.but(library="mxrec-keras")})
        track.cost("Keras", "session", 1.3)


def criteo(track: Track) -> None:
    """The whole model of `examples/criteo.py`, dense layers included, on parsed batches."""
    case = track.reference.but(click_model=True)
    track.race("dim 16", {"mxrec": case, "TFRA": case.but(library="tfra")})
    first, _, trained = np.array(track.entrants["mxrec"].built[0]["samples"])
    for name, entrant in track.entrants.items():
        tolerance = np.abs(trained - first).max() / 100
        logits = entrant.built[0]["samples"][-1]
        np.testing.assert_allclose(logits, trained, 0, tolerance, err_msg=f"{name} trains apart")
        track.record(f"{name}: samples a second", case.batch / entrant.seconds, "")
    track.speed("mxrec", "TFRA")


def _for_memory(track: Track) -> Case:
    """A full table, with steps too small for their buffers to count."""
    return track.reference.but(batch=256, width=1, uniform=True, room=1)


def _memory(track: Track, cases: dict[str, Case]) -> dict[str, int]:
    """How much resident memory each case adds, on the rank where it adds most."""
    # What a library allocates once is charged to a tiny table that is built first.
    tiny = {f"tiny {name}": case.but(keys=1000, candidates=0) for name, case in cases.items()}
    track.enter("dim 16", {**tiny, **cases}, weigh=True)
    return {
        name: max(rank["bytes"] for rank in entrant.built)
        for name, entrant in track.entrants.items()
        if name in cases
    }


def memory(track: Track) -> None:
    """Resident memory of a full table, beyond its weights and Adam's moments."""
    case = _for_memory(track)
    evicting = case.but(options={"on_full": "lru", "max_cold_secs": 86_400})
    admitting = case.but(options={**evicting.options, **_ADMISSION}, candidates=case.keys)
    cases = {"mxrec": case, "mxrec, evicting": evicting, "TFRA": case.but(library="tfra")}
    taken = _memory(track, {**cases, "admitting": admitting})
    each = (taken.pop("admitting") - taken["mxrec, evicting"]) / case.keys
    for name, size in taken.items():
        overhead = size / case.keys - case.row_bytes
        track.record(f"{name}: per row", overhead, " bytes", at_most=None if name == "TFRA" else 48)
    track.record("mxrec: per candidate", each, " bytes", at_most=32)


def checkpoint(track: Track) -> None:
    """Beside a plain write with fsync, and a plain read, of as many bytes. Reads are uncached."""
    keys = round(2.75 * track.reference.keys)  # 4.2 GB of rows and moments
    one_percent = keys // 800 * 8
    case = Case(dim=64, keys=keys, room=1, uniform=True, batch=one_percent, width=1)
    track.enter("dim 64", {"mxrec": case})
    with tempfile.TemporaryDirectory(dir=track.scratch) as folder:
        remote = track.entrants["mxrec"].remote
        [reply] = remote.call("checkpoint", "mxrec", folder, 1 if track.toy else 3)
    found = {name: np.array(values) for name, values in reply.items()}
    track.record("size of a full save", found["save bytes"] / 1e9, " GB")
    for ours, plain, target in (("save", "write", 0.5), ("load", "read", 0.4)):
        for name in (ours, plain):
            track.record(name, found["save bytes"] / found[f"{name} seconds"] / 1e6, " MB/s")
        ratios = found[f"{plain} seconds"] / found[f"{ours} seconds"]
        track.record(f"{ours}: speed over {plain}", ratios, "×", at_least=target)
        track.record(f"{ours}: extra memory", found[f"{ours} memory"] / 1e6, " MB", at_most=256)
    for unit, target in (("bytes", 2), ("seconds", None)):
        share = 100 * found[f"delta {unit}"] / found[f"save {unit}"]
        track.record(f"delta of 1% of rows: {unit} over a full save's", share, "%", at_most=target)


def _delegated(function: str) -> Callable[[Track], None]:
    """A workload that a function of another module builds and times by itself."""

    def workload(track: Track) -> None:
        track.delegate(function)

    # Importing the module would bring TensorFlow into this process, which only gives orders.
    module, _, workload.__name__ = function.partition(".")
    source = ast.parse(Path(__file__).with_name(f"{module}.py").read_bytes())
    functions = {node.name: node for node in source.body if isinstance(node, ast.FunctionDef)}
    workload.__doc__ = ast.get_docstring(functions[workload.__name__])
    return workload


_DELEGATED = (
    *("keras_layers.many_features", "ahead.look_ahead", "growth.growth"),
    *("object_storage.object_storage", "serving.export_lookups", "serving.export_sizes"),
    *("serving.following", "serving.churn", "serving.live_start", "retrieval.top_k"),
    *("tiers.in_memory", "tiers.on_disk", "tiers.behind_a_device", "commands.commands"),
)

WORKLOADS = {
    workload.__name__.replace("_", "-"): workload
    for workload in (
        *(reference, uniform, wide, adagrad, pooled, read_only, new_ids, small_batch, criteo),
        *(admission, full, tables, small_tables, large, threads, many_cores, ranks, device, keras),
        *(distant_ranks, parameter_servers, memory, checkpoint, release, whole_model),
        *map(_delegated, _DELEGATED),
    )
}
