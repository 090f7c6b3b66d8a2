import gzip

import criteo_data
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

ROWS = [
    ["1", "5", "", "-2", *["0"] * 9, "260", "05db9164", "", *["68fd1e64"] * 23, "00c0ffee"],
    ["0", *[""] * 13, "05db9164", *[""] * 25],
]
HEADER = ["Label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]


def text(rows, separator="\t", end="\n", cell="{}"):
    return "".join(separator.join(map(cell.format, row)) + end for row in rows)


def changed(column, value):
    return [ROWS[0][:column] + [value] + ROWS[0][column + 1 :], ROWS[1]]


def cleaned(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [line.cleaned().split("\t") for line in criteo_data.read_lines(path)]


def batches(reader):
    with tf.Graph().as_default(), tf.Session() as sess:
        batch = tf.data.make_one_shot_iterator(reader.dataset()).get_next()
        while True:
            try:
                yield sess.run(batch)
            except tf.errors.OutOfRangeError:
                return


FORMS = {
    "clean": text(ROWS),
    "commas and a header": text([HEADER, *ROWS], ","),
    "semicolons and quotes": text([HEADER, *ROWS], ";", cell='"{}"'),
    "Kaggle's, with an Id": text([["Id", *HEADER], *(["10000000", *row] for row in ROWS)], ","),
    "an index with no name": text([["", *HEADER], *(["7", *row] for row in ROWS)], ","),
    "columns in another order": text([row[::-1] for row in (HEADER, *ROWS)]),
    "a column of notes": text([[*HEADER, "note"], *([*r, '"a,\n""b"""'] for r in ROWS)], ","),
    "a header of other names": text([["y", *(f"I{n}" for n in range(13)), *HEADER[14:]], *ROWS]),
    "gzip": gzip.compress(text(ROWS).encode()),
    "gzip of UTF-16": gzip.compress(text([HEADER, *ROWS]).encode("utf-16")),
    "byte-order mark and CRLF": text(ROWS, end="\r\n").encode("utf-8-sig"),
    "CR": text(ROWS, end="\r"),
    "no last line end": text(ROWS)[:-1],
    "upper case": text(ROWS).upper(),
    "stray spaces": text(ROWS, ",", cell=" {} "),
    "empty lines": "\n \n" + text(ROWS, ",", end="\n\n,,,\n"),
    "trailing separators": text(ROWS, ",", end=",\n"),
    "decimal point": text(changed(13, "260.0")),
    "exponent": text(changed(13, "2.6e+02")),
    "leading zeros lost": text(changed(39, "0xc0ffee")),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, form):
    assert cleaned(tmp_path / "día 1", FORMS[form]) == ROWS


FAULTS = {
    "line 4: expected 40 fields .* got 39": text([HEADER, ROWS[0], [], ROWS[0][1:]]),
    "line 1: expected 40 fields .* got 41": text([[*ROWS[0], "1"]]),
    "line 1: field 1 must be 0 or 1, got '2'": text(changed(0, "2")),
    "line 1: field 1 must be 0 or 1, got 'yes'": text(changed(0, "yes")),
    "line 3: field 1 must be 0 or 1, got 'label'": text([*ROWS, HEADER]),
    "line 1: field 2 must be an integer or empty, got 'nan'": text(changed(1, "nan")),
    "line 1: field 2 must be an integer or empty, got '1.000'": text(changed(1, "1.000")),
    "line 1: field 40 must be .* hexadecimal .* got 'xyz'": text(changed(39, "xyz")),
    "must name Label once, not 0": text([["Id", *HEADER[1:]], *ROWS], ","),
    "must name C1 once, not 2": text([[*HEADER, "c1"], *ROWS]),
    "line 2: expected 41 fields .* got 40": text([["Id", *HEADER], *ROWS]),
    "line 1: expected 40 fields .* got 3": text(changed(2, '"5')),
    "the file is empty": "\n",
    "ended before": gzip.compress(text(ROWS).encode())[:-12],
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_malformed_file_is_refused_with_the_place_and_the_cause(tmp_path, message):
    with pytest.raises(ValueError, match=f"day_0.*{message}"):
        cleaned(tmp_path / "day_0", FAULTS[message])


def test_in_a_shared_table_equal_values_share_an_id_only_within_a_field(tmp_path):
    (tmp_path / "day").write_text(text(ROWS))
    [batch] = batches(criteo_data.Reader([tmp_path / "day"], 8, held_out=False))
    np.testing.assert_array_equal(batch["labels"], [1, 0])
    np.testing.assert_array_equal(batch["counts"], [[5, 0, -2, *[0] * 9, 260], [0] * 13])
    batch = criteo_data.with_distinct_fields(batch)
    ids = np.stack([batch[name] for name in HEADER[14:]], 1)
    np.testing.assert_array_equal(ids[0] == ids[1], [True] * 2 + [False] * 24)
    assert len(np.unique(ids)) == 2 * 26 - 2


def test_ranks_share_each_batch_and_every_tenth_example_is_held_out(tmp_path):
    files = [tmp_path / "a", tmp_path / "b"]
    for path, numbers in zip(files, (range(1, 8), range(8, 22))):
        path.write_text(text(changed(1, str(number))[0] for number in numbers))

    def numbers(held_out, rank=0, ranks=1, skip=0):
        reader = criteo_data.Reader(files, 6, held_out, rank, ranks)
        reader.skip = skip
        return [batch["counts"][:, 0].tolist() for batch in batches(reader)]

    assert numbers(True) == [[10, 20]]
    assert numbers(False, 0, 2, skip=6) == [[7, 9, 12], [14, 16, 18], [21]]
    assert numbers(False, 1, 2, skip=6) == [[8, 11, 13], [15, 17, 19], []]
