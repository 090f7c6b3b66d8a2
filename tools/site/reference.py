"""A hook of MkDocs that adds a page for each module with `__all__`, for mkdocstrings to fill."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Iterator

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[2]


def public_modules(module: griffe.Module) -> Iterator[griffe.Module]:
    if module.exports:
        yield module
    for name, member in sorted(module.members.items()):
        if not member.is_alias and member.is_module and not name.startswith("_"):
            yield from public_modules(member)


def page_of(module: griffe.Module, shown: dict[str, str]) -> str:
    """`shown` has the public name of each object that has its place already, and gains others."""
    summary = module.docstring.value.split("\n\n")[0] if module.docstring else ""
    parts = [f"# {module.path}", re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](../\1)", summary)]
    for name in sorted(map(str, module.exports), key=lambda name: (name[0] == "_", name.lower())):
        member, public = module[name], f"{module.path}.{name}"
        if member.is_module:
            continue
        first = shown.setdefault(member.canonical_path, public)
        if first != public:
            parts.append(f"## `{public}`\n\nThe same as [`{first}`][{first}].")
        elif member.is_attribute:
            parts.append(f"::: {public}\n    options: {{show_if_no_docstring: true}}")
        else:
            parts.append(f"::: {public}")
    return "\n\n".join(parts)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    package = griffe.load(
        "mxrec", search_paths=[ROOT], allow_inspection=False, resolve_aliases=True
    )
    shown: dict[str, str] = {}
    pages = []
    for module in public_modules(package):
        place = f"api/{module.path}.md"
        files.append(File.generated(config, place, content=page_of(module, shown)))
        pages.append({module.path: place})
    reference = next(section["Reference"] for section in config.nav if "Reference" in section)
    reference.append({"Classes and functions": pages})
    return files
