"""The manual is complete and its examples run."""

import re

import pytest
import tensorflow.compat.v1 as tf

import mxrec
from tests.environment import HAS_KERAS_3, ROOT

PAGES = {
    path: path.read_text(encoding="utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```$", PAGES[page], re.DOTALL | re.MULTILINE)


# test_operating.py runs the guide whose examples take turns with shell commands.
WITH_EXAMPLES = [page for page in PAGES if examples(page) and page.name != "operating.md"]


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    """A page's examples run in order and share their names. One that calls `init` starts afresh."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    names = {"__name__": "__main__"}
    try:
        for example in examples(page):
            if "keras" in example and not HAS_KERAS_3:
                pytest.skip("the rest of this page needs Keras 3")
            if "tf.estimator" in example and not hasattr(tf, "estimator"):
                pytest.skip("this page needs Estimators")
            if "mxrec.init(" in example:
                mxrec.shutdown()
            exec(compile(example, str(page), "exec"), names)
    finally:
        mxrec.shutdown()


def test_every_public_name_is_in_the_reference():
    reference = PAGES[ROOT / "docs/api.md"]
    assert [name for name in mxrec.__all__ if not re.search(rf"`{name}\b", reference)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", PAGES[page])
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = (page.parent / target).resolve() if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)$", PAGES[linked], re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", line).lower().replace(" ", "-") for line in headings]
            assert anchor in slugs, f"{target}#{anchor}"
