"""`mxrec inspect --table`, its page, and the columns of `read_table`."""

import html.parser
import json
import shutil
import sys

import numpy as np
import pytest

import mxrec
from tests.checkpoint.test_format import FORMAT_1
from tests.commands import stored
from tests.commands.stored import BIG
from tests.commands.trained import Trainer, session
from tests.environment import ROOT, newest_only, oldest_and_newest

pytestmark = oldest_and_newest
COLUMNS = ("ticks", "state", "ids", "counts", "values", "times")


@newest_only
def test_the_report_agrees_with_the_live_table(runtime, tmp_path, run, small_chunks):
    with session() as sess:
        job = Trainer(sess, tmp_path).fill()
        asked = [BIG[0], BIG[1], BIG[30], BIG[31], -5]
        live = job.item.run(lambda _: job.item.table.describe(job.item.ids), asked)
        top = job.item.run(lambda _: job.item.table.top(5))
        size, stats = job.item.size(), job.item.stats()
    options = "--table", "item", "--top", 5, "--id", *asked
    report = json.loads(run("inspect", tmp_path, *options, "--json"))
    assert (report["step"], report["rows"], report["fullness"]) == (3, size, size / 64)
    assert (report["candidates"], report["min_used_times"]) == (2, 2)
    assert report["stats"].items() <= stats.items() and "hits" in report["stats"]
    assert [(int(row["id"]), row["count"]) for row in report["top"]] == list(zip(*top))
    histories = {int(each["id"]): each["steps"] for each in report["ids"]}
    for key, count, time in zip(asked, live["count"], live["last_used"]):
        assert (histories[key][2]["count"], histories[key][2]["last_used"] or -1) == (count, time)
    assert [[step["status"][0] for step in histories[key]] for key in asked] == [
        list(statuses) for statuses in ("pppp", "paaa", "wwww", "aaap", "aaaa")
    ]
    assert [step.get("abandoned") for step in report["steps"]] == [None, None, None, True]
    text = run("inspect", tmp_path, *options)
    assert f"{size} rows of 64" in text and "5 (abandoned)" in text and str(BIG[0]) in text
    assert "pass --table" in run("inspect", tmp_path, "--top", 1, status=1)


def test_spreads_are_numpys(tmp_path, run, small_chunks):
    random, count = np.random.RandomState(0), 500
    ids, values = random.permutation(count) - 100, np.float32(random.lognormal(size=(count, 3)))
    counts, ages = random.zipf(1.3, count).clip(max=2**32 - 1), random.randint(0, 10**7, count)
    values[0, 1], values[1], times = np.nan, 3e38, 10**9 - ages
    times[:3] = 2**63 - 1
    table = {"ids": ids, "values": values, "counts": counts, "times": times, "now": 10**9}
    stored.write_step(tmp_path, 1, {"item": table}, shards=3)
    report = json.loads(run("inspect", tmp_path, "--top", 40, "--json"))
    assert [shard["rows"] for shard in report["shards"]] == np.bincount(ids % 3).tolist()
    assert (report["undated_rows"], report["nonfinite_rows"], report["fullness"]) == (3, 1, None)
    assert [int(row["id"]) for row in report["top"]] == ids[np.lexsort([ids, -counts])][
        :40
    ].tolist()
    norms = np.linalg.norm(values[1:].astype(float), axis=1).clip(max=np.finfo(np.float32).max)
    for name, numbers in (("counts", counts), ("ages", ages[3:]), ("norms", norms)):
        spread, ordered = report[name], np.sort(numbers)
        expected = [ordered[-(-len(ordered) * p // 100) - 1] for p in (10, 50, 90, 99)]
        found = [spread[key] for key in ("p10", "p50", "p90", "p99", "min", "max", "mean")]
        np.testing.assert_allclose(found, [*expected, *ordered[[0, -1]], ordered.mean()], 5e-4)
        edges = [*(bar["from"] for bar in spread["histogram"]), np.inf]
        assert [bar["rows"] for bar in spread["histogram"]] == list(np.histogram(numbers, edges)[0])


@pytest.mark.parametrize(
    "fixture",
    [FORMAT_1, ROOT / "tests/serving/released/ckpt", ROOT / "tests/checkpoint/released/keras"],
)
def test_columns_and_reports_of_released_folders(fixture, run, small_chunks):
    held = stored.everything(fixture)[mxrec.latest_step(fixture), "item"]["rows"]
    arrays = dict(zip(COLUMNS, mxrec.read_table(fixture, "item", columns=COLUMNS)))
    assert sorted(arrays["ids"].tolist()) == sorted(held)
    is_narrow = "serving" in str(fixture)
    for name in ("ticks", "counts", "times") + ("state", "values") * (not is_narrow):
        assert arrays[name].tolist() == [held[key][name] for key in arrays["ids"].tolist()]
    assert (arrays["counts"].dtype, arrays["values"].dtype) == (np.uint32, np.float32)
    (counts,) = mxrec.read_table(fixture, "item", columns=["counts"])
    assert counts.tolist() == arrays["counts"].tolist()
    report = json.loads(run("inspect", fixture, "--top", 1, "--json"))
    assert (report["rows"], report["top"][0]["count"]) == (len(held), counts.max())
    assert report["dtype"] == ("bfloat16" if is_narrow else "float32")


def test_mistakes_and_damage_are_named(tmp_path, run):
    for columns in ("ids", (), ("ids", "keys")):
        with pytest.raises(ValueError, match="columns must be"):
            mxrec.read_table(FORMAT_1, "item", columns=columns)
    for options, message in [
        (["--table", "user"], 'which has "item"'),
        (["--id", "ann"], "pass --strings"),
        (["--id", 2**64 - 1], "has it as -1"),
        (["--id", "1e18"], "lost digits"),
        (["--top", -1], "--top must be"),
    ]:
        assert message in run("inspect", FORMAT_1, *options, status=1)
    folder = shutil.copytree(FORMAT_1, tmp_path / "ckpt")
    stored.write_step(folder, 7, {"item": {"ids": [], "values": np.zeros((0, 2))}})
    shutil.rmtree(folder / "mxrec-2")
    said = run("inspect", folder, "--id", 3, "--top", 3, status=1)
    assert "0 rows" in said and "rests on step 2, which is missing" in said


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


def test_the_page_needs_no_network_and_keeps_text_as_text(start, tmp_path, run):
    pytest.importorskip("matplotlib")
    from mxrec.commands import inspecting, page

    start(backend="native")
    odd = "<img src=x onerror=alert(1)>$a_{$ & \"'"
    folder, output = tmp_path / odd, tmp_path / "item.html"
    with session() as sess:
        Trainer(sess, folder).fill()
    options = "--table", "item", "--top", 3, "--strings", "--id", f"</table>{odd}", "--json"
    report = json.loads(run("inspect", folder, *options, "--html", output))
    drawn = Page(output.read_text(encoding="utf-8"))
    assert drawn.tags.count("svg") == 7 and drawn.text.count(odd) == 2
    assert all(link.startswith("#") for link in drawn.links) and str(BIG[0]) in drawn.text
    # No table can have such a name, but the page does not count on that.
    report.update(table=odd, optimizer=odd)
    renamed = Page(page.render(report, "ckpt", inspecting.headline(report), []))
    assert renamed.text.count(odd) == 3
    assert not {"script", "img", "link", "iframe"} & {*drawn.tags, *renamed.tags}

    stored.write_step(tmp_path / "empty", 1, {"_a.b-c": {"ids": [], "values": np.zeros((0, 2))}})
    run("inspect", tmp_path / "empty", "--html", output)
    assert "<h1>_a.b-c</h1>" in output.read_text(encoding="utf-8")


def test_the_page_says_what_to_install(tmp_path, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "mxrec.commands.page", raising=False)
    monkeypatch.delattr("mxrec.commands.page", raising=False)
    assert "pip install matplotlib" in run("inspect", FORMAT_1, "--html", tmp_path / "x", status=1)
