"""Reads checkpoint folders by their documented format, with NumPy alone, and makes some."""

import json
import os
import threading
from pathlib import Path

import numpy as np

from mxrec.format import manifest, writing
from mxrec.format.contents import Progress
from mxrec.format.folder import Folder
from mxrec.format.header import GROUPS, Header
from mxrec.format.offline import shard_files
from tests.checkpoint import crashes

# Ids whose bytes occur nowhere by chance. No float holds any of them.
BIG = [0x5A17C3E9B2D4F681 + 0x0101010101 * n for n in range(40)]


def manifests(folder):
    """Every save, by its step and token."""
    found = [json.loads(path.read_text()) for path in Path(folder).glob("mxrec-*/*.json")]
    return {(each["step"], each["token"]): each for each in found}


def contents(folder, save, name, saves=None):
    """By group and id, a dictionary of the stored columns."""
    saves = saves or manifests(folder)
    number = [table["name"] for table in saves[save]["tables"]].index(name)
    table = saves[save]["tables"][number]
    held = {"rows": {}, "waiting": {}}
    if table["base"]:
        held = contents(folder, (table["base"]["step"], table["base"]["token"]), name, saves)
    held["accumulated"] = {}
    for group in ("removed_rows", "removed_waiting", "rows", "waiting", "accumulated"):
        for part in range(len(table["shards"])):
            start = f"{save[1]}.{number}.{part}.{group}."
            paths = Path(folder, f"mxrec-{save[0]}").glob(f"{start}*.npy")
            arrays = {path.name[len(start) : -4]: np.load(path).tolist() for path in paths}
            for place, key in enumerate(arrays.pop("ids", [])):
                assert key % len(table["shards"]) == part
                if group.startswith("removed_"):
                    held[group[len("removed_") :]].pop(key, None)
                else:
                    held[group][key] = {column: array[place] for column, array in arrays.items()}
    assert len(held["rows"]) == sum(shard["size"] for shard in table["shards"])
    return held


def everything(folder):
    """The `contents` of each table, for every step and every prefix."""
    saves, found = manifests(folder), {}
    for path in [*Path(folder).glob("mxrec-*/manifest.json"), *Path(folder).glob("*.mxrec")]:
        named = json.loads(path.read_text())
        save = named["step"], named["token"]
        for name in (table["name"] for table in saves[save]["tables"]):
            label = named["step"] if path.suffix == ".json" else path.name
            found[label, name] = contents(folder, save, name, saves)
    return found


def without(found, ids, table="item"):
    return {
        (label, name): {
            group: {key: e for key, e in entries.items() if name != table or key not in ids}
            for group, entries in held.items()
        }
        for (label, name), held in found.items()
    }


def files(folder):
    paths = [os.path.join(above, name) for above, _, names in os.walk(folder) for name in names]
    return {path[len(str(folder)) + 1 :]: Path(path).read_bytes() for path in paths}


def moments_of(work, folder, every=True):
    """The `files` that a kill would leave, before each write of `work` and at its end."""
    found, one_at_a_time = {}, threading.Lock()

    def look(*call):
        if every or call[1:2] != ("write",):
            with one_at_a_time:
                now = files(folder)
            named = (item for item in now.items() if every or not item[0].endswith(".npy"))
            found[frozenset((name, len(data), data[:64]) for name, data in named)] = now

    with crashes.watching(look):
        work()
    look()
    return list(found.values())


def put_back(folder, wanted):
    for name, data in {**dict.fromkeys(files(folder)), **wanted}.items():
        path = Path(folder, name)
        if path.exists() and path.read_bytes() != data:
            path.unlink()
        if data is not None and not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)


def traces(found, ids, table="item"):
    """The bytes of those ids, as numbers and as text, and of their random float32 vectors."""
    marks = {np.int64(key).tobytes() for key in ids} | {str(key).encode() for key in ids}
    for held in (held for (_, name), held in found.items() if name == table):
        entries = [each[key] for each in held.values() for key in ids if key in each]
        vectors = [
            e[column] for e in entries for column in ("values", "state", "sums") if column in e
        ]
        marks |= {np.float32(v).tobytes() for v in vectors if len(set(v)) > 2}
    return marks


def holding(folder, marks):
    """The files in whose name or bytes any of the marks is."""
    stored = files(folder).items()
    return sorted(n for n, data in stored if any(m in data or m in n.encode() for m in marks))


def write_step(folder, step, tables, shards=1):
    """A whole save. `tables` has the ids and values of each, and any other column of its rows."""
    folder, save, entries = Folder(folder), manifest.Save(step, f"{step + 1:016x}"), []
    plan = writing.Plan(save, set(tables))
    with shard_files.saving(folder, plan):
        for number, (name, given) in enumerate(tables.items()):
            ids, parts = np.int64(given["ids"]), []
            for part in range(shards):
                own = ids % shards == part
                lengths = {**dict.fromkeys(GROUPS, 0), "rows": int(own.sum())}
                moment = Progress({}, given.get("now"), "", ())
                header = Header(np.shape(given["values"])[1], lengths["rows"], moment, lengths)
                chunk = {
                    array: np.asarray(given.get(array[5:], 0 * ids), layout.dtype)[own]
                    for array, layout in header.arrays().items()
                }
                checksums = shard_files.write(
                    folder, save, number, part, header.arrays(), iter([chunk]), lambda _: None
                )
                parts.append(manifest.shard_entry(header, checksums))
            entries.append(manifest.table_entry(name, None, parts))
        writing.publish(folder, plan, entries)
