"""A hook of MkDocs that reports a page whose structure differs between the site and the repository.

Hosts of repositories follow CommonMark, and MkDocs does not. Where the two disagree, the site would
silently show a list or a table as a run of text.
"""

from __future__ import annotations

import logging
import re
from collections import Counter
from typing import Any

from markdown_it import MarkdownIt
from mkdocs.structure.pages import Page

log = logging.getLogger("mkdocs.hooks.dialects")
commonmark = MarkdownIt("commonmark").enable("table")


def blocks_of(html: str) -> Counter[str]:
    return Counter(re.findall(r"<(ul|ol|li|table|td|pre|h[1-6])\b", html))


def on_page_content(html: str, page: Page, **unused: Any) -> None:
    if "\n::: " in page.markdown:  # mkdocstrings fills this page.
        return
    site, repository = blocks_of(html), blocks_of(commonmark.render(page.markdown))
    for tag in sorted((site - repository) + (repository - site)):
        log.warning(
            f"{page.file.src_uri} has {site[tag]} <{tag}> on the site and {repository[tag]} in the "
            "repository. Put a blank line before each list and table, indent what belongs to a "
            "list's item by four spaces, and keep | out of a table's cells"
        )
