"""A hook of MkDocs, by which links that work in the repository work on the site.

MkDocs knows only docs/. This adds the README, and every file or folder that a page links to. A link
to something that the repository lacks stays as it is, for MkDocs to report.
"""

from __future__ import annotations

import posixpath
import re
import subprocess
from pathlib import Path
from typing import Any, Iterator

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[2]
# Code comes first, so that what looks like a link in it is passed over.
LINK = re.compile(r"(?ms)^ *```.*?^ *```$|`[^`\n]+`|\]\((?P<target>[^)#:\s]+)(?=[)#])")
IMAGES = (".gif", ".jpg", ".png", ".svg")
SEARCHED_LAST = "---\nsearch:\n  boost: 0.1\n---\n"
UNSEARCHED = "---\nsearch:\n  exclude: true\n---\n"


def repository() -> set[str]:
    """Its files and folders, without those that git ignores."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    files = [Path(name) for name in names if name and (ROOT / name).exists()]
    return {path.as_posix() for file in files for path in (file, *file.parents)} - {"."}


def place_of(path: str) -> str:
    """Where a path of the repository is on the site."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path[len("docs/") :]
    return path if path.endswith((".md", *IMAGES)) else f"{path}.md"


def page_of(path: str, known: set[str]) -> str:
    """The Markdown that shows a path, with links as they would be in the repository."""
    file = ROOT / path
    if file.is_dir():
        inside = sorted(Path(each).name for each in known if posixpath.dirname(each) == path)
        items = "".join(f"- [`{name}`]({file.name}/{name})\n" for name in inside)
        return f"{UNSEARCHED}# {path}/\n\n{items}"
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".md":
        return SEARCHED_LAST + text if path == "CHANGELOG.md" else text
    code = f"````{file.suffix[1:]}\n{text}````\n"
    return f"{UNSEARCHED}# {path}\n\n{code}"


def relinked(text: str, path: str, known: set[str], linked: list[str]) -> str:
    """The page at `path` with the site's links. What they lead to is appended to `linked`."""

    def replace(match: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), match["target"] or ""))
        if not match["target"] or target not in known:
            return match[0]
        linked.append(target)
        return "](" + posixpath.relpath(place_of(target), posixpath.dirname(place_of(path)) or ".")

    return LINK.sub(replace, text)


def pages_in(nav: Any) -> Iterator[str]:
    if isinstance(nav, str):
        yield nav
    else:
        for entry in nav.values() if isinstance(nav, dict) else nav:
            yield from pages_in(entry)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    known = repository()
    manual = [file.src_uri for file in files.documentation_pages()]
    waiting = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", *(f"docs/{uri}" for uri in manual)]
    done = set()
    while waiting:
        path = waiting.pop()
        if path in done:
            continue
        done.add(path)
        place = place_of(path)
        if not place.endswith(".md"):
            if place not in files.src_uris:
                files.append(File.generated(config, place, abs_src_path=str(ROOT / path)))
            continue
        text = page_of(path, known)
        if (ROOT / path).is_dir() or path.endswith(".md"):
            text = relinked(text, path, known, waiting)
        if place in manual:
            files.src_uris[place].content_string = text
        else:
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, place, content=text, inclusion=unlisted))

    style = Path(__file__).with_name("site.css")
    files.append(File.generated(config, style.name, abs_src_path=str(style)))
    listed = set(pages_in(config.nav))
    guides = next(section["Guides"] for section in config.nav if "Guides" in section)
    guides += [uri for uri in manual if uri not in listed]
    return files
