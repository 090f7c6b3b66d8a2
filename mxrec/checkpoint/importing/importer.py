"""One import: checks the tables, and then writes them as a step, whole or not at all."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import re
import secrets
import tempfile
from typing import Any, Iterator, Sequence

from mxrec.checkpoint.importing import deeprec, rec_sdk, tfra, variable
from mxrec.checkpoint.importing.source import Source, number_in
from mxrec.checkpoint.importing.table import Table
from mxrec.config import checks
from mxrec.config.table_spec import check_name
from mxrec.format import manifest, prefixes, writing
from mxrec.format.folder import Folder
from mxrec.format.manifest import Save
from mxrec.format.offline import shard_files
from mxrec.io import paths, progress, trees

_READERS = {"tfra": tfra.read, "deeprec": deeprec.read, "variable": variable.read}


def run(options: argparse.Namespace) -> tuple[int, list[Table]]:
    """Gives the step that it has written, and its tables."""
    folder = Folder(options.folder, "the folder")
    for name in ("step", "updates"):
        if getattr(options, name) is not None:
            checks.integer(f"--{name}", getattr(options, name), 0, manifest.MOST_STEP)
    if options.initial_accumulator_value is not None:
        checks.number("--initial-accumulator-value", options.initial_accumulator_value, 0)
    if len(options.source) > 1 and options.library in _READERS:
        raise ValueError(f"only rec-sdk-v1 takes several sources, got {len(options.source)}")
    with contextlib.ExitStack() as stack:
        local = [stack.enter_context(_local(paths.check("a source", s))) for s in options.source]
        if options.library in _READERS:
            source = _READERS[options.library](local[0], options)
        else:
            source = rec_sdk.read(local, options)
        step = (source.step or 0) if options.step is None else options.step
        checks.integer("the source's step, which --step can replace,", step, 0, manifest.MOST_STEP)
        updates = functools.lru_cache(None)(lambda: _updates(source, options))
        tables = [
            Table(name, source.tables[stored](), options, updates)
            for name, stored in _chosen(source, options).items()
        ]
        _write(folder, Save(step, secrets.token_hex(8)), tables)
    return step, tables


@contextlib.contextmanager
def _local(path: str) -> Iterator[str]:
    """A source at a URL is copied, under its own name. Errors name the original."""
    if paths.file_system(path).is_local:
        yield path
        return
    above, name = os.path.split(path)
    with tempfile.TemporaryDirectory(prefix="mxrec-") as copy:
        if prefixes.is_prefix(path):
            number = number_in(name)
            beside = tfra.FILES + ("/" if number is None else f"-{number}/")
            for start in (f"{name}.index", f"{name}.data-", f"{name}-", beside):
                trees.download(above, copy, start)
        else:
            trees.download(path, os.path.join(copy, name))
        try:
            yield os.path.join(copy, name)
        except ValueError as error:
            raise ValueError(str(error).replace(f"{copy}/", path[: -len(name)])) from None


def _chosen(source: Source, options: argparse.Namespace) -> dict[str, str]:
    """The stored names, by the new ones."""
    if not source.tables:
        raise ValueError(f"{options.source[0]} has no table of the kind {options.library}")
    chosen: dict[str, str] = {}
    asked = [table.partition("=")[::2] for table in options.table]
    for stored, name in asked or [(stored, "") for stored in source.tables]:
        if stored not in source.tables:
            known = ", ".join(f'"{other}"' for other in source.tables)
            raise ValueError(f'{options.source[0]} has no table "{stored}", only {known}')
        name = name or re.sub(r"[^0-9A-Za-z_.-]", "_", stored)
        try:
            if chosen.setdefault(check_name(name), stored) != stored:
                raise ValueError(f'"{chosen[name]}" would be named "{name}" too')
        except ValueError as error:
            raise ValueError(
                f'{checks.about(stored)}{error}; pass --table "{stored}=NAME"'
            ) from None
    return dict(sorted(chosen.items()))


def _updates(source: Source, options: argparse.Namespace) -> int:
    found = source.updates() if options.updates is None else options.updates
    if found is None:
        raise ValueError(
            f"{options.source[0]} does not say for certain how many steps Adam has taken; pass "
            "--updates, or --optimizer none for the rows alone"
        )
    return min(found, manifest.MOST_STEP)


def _write(folder: Folder, save: Save, tables: Sequence[Table]) -> None:
    plan = writing.Plan(save, {table.name for table in tables})
    with shard_files.saving(folder, plan):
        if folder.is_complete(save.step):
            raise ValueError(
                f"there is a {folder.describe(save.step)} already; pass another folder or --step"
            )
        entries = [_write_table(folder, save, *numbered) for numbered in enumerate(tables)]
        writing.publish(folder, plan, entries)


def _write_table(folder: Folder, save: Save, number: int, table: Table) -> dict[str, Any]:
    layouts = table.header.arrays()
    total = sum(layout.nbytes for layout in layouts.values())
    with progress.bar(f"importing {table.name}", total) as advance:
        checksums = shard_files.write(folder, save, number, 0, layouts, table.chunks(), advance)
    return manifest.table_entry(table.name, None, [manifest.shard_entry(table.header, checksums)])
