"""An extension of Griffe, for the two ways in which our docstrings depart from Google's style."""

from __future__ import annotations

import re
from typing import Any

import griffe

# An example has no heading, and runs to the next blank line, as for doctest.
EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
# Several arguments share a description, as in `beta1, beta2: the decay rates`.
NAMES = re.compile(r"^  (?:[*\w]+,\s+)+[*\w]+(?=:)", re.MULTILINE)
# Griffe would take what follows an ordinary space for a type.
EN_SPACE = "\u2002"


class Docstrings(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **unused: Any) -> None:
        if obj.docstring:
            text = EXAMPLE.sub(r"```pycon\n\g<0>\n```", obj.docstring.value)
            obj.docstring.value = NAMES.sub(
                lambda names: "  " + EN_SPACE.join(names[0].split()), text
            )
