"""`mxrec plan`, and the files of ids and of samples as people save them."""

import collections
import gzip
import json
import sys

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

import mxrec
from mxrec.commands import ids as id_text
from mxrec.commands import samples
from mxrec.commands.arguments import OPTIMIZERS
from mxrec.embedding.optimizers.catalog import RULES
from tests.environment import newest_only, oldest_and_newest

pytestmark = oldest_and_newest

A, B, C = 2**63 - 1, 2**53 + 1, -(2**63)
RANDOM = np.random.RandomState(0)
# Neighbours above 2^53, which a float would take for one id.
SAMPLE = {"user id": 2**62 + RANDOM.zipf(1.3, 3000) % 10**6, "item": RANDOM.randint(-40, 40, 3000)}
LINES = [f"{user},{item}" for user, item in zip(*SAMPLE.values())]


@pytest.fixture
def plan(run, tmp_path):
    def plan_of(data, *options, name="sample.csv", status=0):
        if data is not None:
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        if status:
            return run("plan", tmp_path / name, *options, status=status)
        return json.loads(run("plan", tmp_path / name, *options, "--json"))

    return plan_of


def assert_counts(report, sample=SAMPLE):
    assert [table["column"] for table in report["tables"]] == list(sample)
    for table, ids in zip(report["tables"], sample.values()):
        counts = np.array(list(collections.Counter(list(ids)).values()))
        assert (table["lookups"], table["distinct"]) == (len(ids), len(counts))
        for each in table["thresholds"]:
            least = each["min_used_times"]
            assert each["rows"] == (counts >= least).sum()
            assert each["coverage"] == pytest.approx(counts[counts >= least].sum() / len(ids))
            assert each["expected"] == pytest.approx(counts[counts > least].sum() / len(ids))


def test_text_as_people_save_it(plan, monkeypatch):
    for name, value in (("_BATCH", 1000), ("_RUN", 1000), ("_PART", 100)):
        monkeypatch.setattr(samples, name, value)
    plain = "\n".join(["user id,item", *LINES])
    for data in [
        plain,
        plain.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        plain.replace("\n", "\r").replace(",", "\t").encode("utf-16"),
        "sep=;\nClicks of May, 2026;\n;\n" + plain.replace(",", ";") + "\n;\n",
        "Café\n\n".encode("cp1252") + plain.replace(",", " | ").encode(),
        '"' + plain.replace(",", '","').replace("\n", '"\n"') + '"',
        plain.replace("\n", ",\n") + ",\nNA,,\n",
    ]:
        assert_counts(plan(data))
    assert_counts(plan(gzip.compress(plain.encode()), name="sample.csv.gz"))
    assert_counts(plan("\n".join(LINES)), dict(zip(("column_1", "column_2"), SAMPLE.values())))
    assert_counts(plan("Items of May\nitem\n3\n\n4.0\n3"), {"item": [3, 4, 3]})
    assert_counts(plan("hex\n1f\n2a\n17\n1f", "--strings"), {"hex": ["1f", "2a", "17", "1f"]})
    assert_counts(plan("a,b\nx,1\ny,01\nx,\n", "--strings"), {"a": "xyx", "b": ["1", "01"]})


def test_npz_and_parquet(plan, tmp_path):
    words = ["a", "b", "a", "é"]
    np.savez_compressed(
        tmp_path / "s.npz", **SAMPLE, bags=[[1, 2], [2, 2]], words=words, price=[0.5], o=[{}]
    )
    assert_counts(plan(None, name="s.npz"), {**SAMPLE, "bags": [1, 2, 2, 2], "words": words})
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    columns = {
        "gaps": [A, None, A - 1, A],
        "bags": [[B, B - 1], [], None, [B]],
        "words": pyarrow.array(words).dictionary_encode(),
        "price": [0.5] * 4,
    }
    parquet.write_table(pyarrow.table(columns), tmp_path / "s.parquet")
    expected = {"gaps": [A, A - 1, A], "bags": [B, B - 1, B], "words": words}
    assert_counts(plan(None, name="s.parquet"), expected)
    assert "not a sound Parquet" in plan("x", name="bad.parquet", status=1)


@newest_only
def test_the_section_makes_tables_of_those_bytes_that_hold_the_sample(run, tmp_path):
    sample = {"user id": RANDOM.zipf(1.1, 400_000) % 10**7, "item.id": RANDOM.zipf(1.3, 400_000)}
    np.savez(tmp_path / "s.npz", **sample)
    options = "plan", tmp_path / "s.npz", "--memory", "12M", "--dim", 8, "--optimizer", "adagrad"
    report, text = json.loads(run(*options, "--json")), run(*options)
    assert 9e6 < report["bytes"] <= 12e6 and text.count("<- chosen") == 2
    assert [table["min_used_times"] > 1 for table in report["tables"]] == [True, False]
    (tmp_path / "job.toml").write_text(text[text.index("# With") :])
    mxrec.init(tmp_path / "job.toml")
    try:
        with tf.Graph().as_default(), tf.Session() as sess:
            for planned, ids in zip(report["tables"], sample.values()):
                least = planned["min_used_times"]
                (chosen,) = [t for t in planned["thresholds"] if t["min_used_times"] == least]
                table = mxrec.get_embedding_table(planned["name"])
                train = mxrec.AdagradOptimizer(0.1).minimize(mxrec.embedding_lookup(table, ids))
                sess.run(tf.tables_initializer())
                sess.run(train)
                stats = sess.run(table.stats())
                assert (stats["size"], stats["evicted"]) == (chosen["rows"], 0)
                assert stats["bytes"] == pytest.approx(chosen["bytes"], rel=0.02)
    finally:
        mxrec.shutdown()


def test_it_counts_the_state_that_each_rule_has():
    for name, floats in OPTIMIZERS.items():
        rule = RULES[name.replace("-", "_")]
        assert floats == (len(rule.vectors), len(rule.scalars))


def test_a_sample_that_cannot_be_read_names_the_cause(plan, run, tmp_path, monkeypatch):
    for data, options, message in [
        ("", [], "is empty"),
        ("a,b\n", [], "no column of ids"),
        ("a,b\nx,y\n", [], "pass --strings"),
        ("a,b\n1,2\n1.2E+18,3\n", ["--column", "a"], 'line 3, "1.2E+18" has been through a float'),
        ("a,b\n1,2\n", ["--column", "c"], 'it has "a", "b"'),
        ("a,b\n" + "1,2\n" * 9 + "1,234,5\n", [], "line 11 of"),
        ('a,b\n1,2\n"3,4\n5,6\n', [], "stray quote"),
        ("a,b\n1,2\n", ["--memory", "lots"], "such as 500M"),
        ("a,b\n1,2\n", ["--memory", "10"], "the smallest tables take"),
        (b"PK\x03\x04", [], "save it as CSV"),
    ]:
        assert message in plan(data, *options, status=1)
    assert "not a sound .npz" in plan("x", name="s.npz", status=1)
    (tmp_path / "s.csv").write_text("a,b\n1,2.5\n")
    assert '"b" is left out: in line 2, "2.5"' in run("plan", tmp_path / "s.csv")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in plan("PAR1", name="s.parquet", status=1)


@pytest.fixture
def read(tmp_path):
    def read_ids(data, strings=False, column=None):
        (tmp_path / "ids").write_bytes(data if isinstance(data, bytes) else data.encode())
        return id_text.read_file(str(tmp_path / "ids"), strings, column).tolist()

    return read_ids


def test_files_of_ids_as_people_save_them(read):
    plain = f"{A}\n{B}\n{C}\n7\n"
    for data in [
        plain.rstrip(),
        plain.replace("\n", "\r\n").encode("utf-8-sig"),
        plain.replace("\n", "\r").encode("utf-16"),
        f"Löschungen vom 3. Mai 2026\n\nuser_id\n{plain}".encode("cp1252"),
        f'"id";\n"{A}";\n;\n  +{B}\t\n# Ann\n\ufeff{C},,\n7.0\n',
    ]:
        assert read(data) == [A, B, C, 7]
    assert read(f"Requests\nday;user\n3;{A}\n4;\n5;{B}\n", column="user") == [A, B]
    for data, message in [
        (f"{A}\n9.00720E+15\n", "line 2 .* lost digits"),
        (f"1.2e18\n{A}\n", "line 1 .* lost digits"),
        (f"{B}.0\n", "lost digits"),
        (f"u17\n{A}\n", "line 1 .* pass --strings"),
        (f"{A}\nann\n", "line 2 .* pass --strings"),
        ("ann\nbob\n", "line 1 .* pass --strings"),
        ("1,234\n", "one id to a line"),
        ("1 2 3\n", "one id to a line"),
        ("user,day\nann,3\n7\n", "line 2 .* --column"),
        (f"{2**63}\n", f"has it as {C}"),
        ("\n\n", "has no ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            read(data)


def test_strings_get_the_ids_that_a_table_gives_them(read, native_sess):
    texts = ["żuk", "007", "Smith, Ann", " x"]
    expected = native_sess.run(mxrec.string_ids(texts)).tolist()
    assert read('żuk \r\n007\r\n\r\n"Smith, Ann"\r\n" x"'.encode("utf-16"), True) == expected
    assert read("day,name\n1,żuk\n2,007\n", True, "name") == expected[:2]
    for data, message in (("żuk".encode("cp1250"), "as UTF-8"), ("Smith, Ann", "double quotes")):
        with pytest.raises(ValueError, match=message):
            read(data, True)
