"""A record is trained whole, held out or listed as dropped."""

import io
import json

import pyarrow
import pytest
from pyarrow import parquet

A, B = '{"text": "aa"}', '{"text": "bb"}'
PRETTY = json.dumps(
    [{"text": "aa"}, {"text": "?", "more": [{"text": "c"}]}, {"text": "bb"}], indent=2
)


def as_parquet(rows):
    sink = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


# Each holds the texts aa and bb, and bad records on these lines.
SPOILED = {
    "cut.jsonl": (f'{A}\n{{"text": "c\n{{"text": \n{B}\n{{"te', [2, 3, 5]),
    "first.jsonl": (f'{{"txt": "c"}}\n{A}\n{B}', [1]),
    "log.jsonl": (f" {A}\n[INFO] 50% done\n  7 of 9\n [1, 2]\n  {B}", [2, 3, 4]),
    "values.jsonl": (f'{A}\n{{"text": [1]}}\n{{"text": "c", "text": "d"}}\n{B}', [2, 3]),
    "latin.jsonl": (f'{A}\n{{"text": "café"}}\n{B}'.encode("latin-1"), [2]),
    "array.json": (f"[{A}, null, {B}]", [1]),
    "pretty.json": (PRETTY.replace('"?"', "?"), [5]),
    "cells.csv": ('id,text\n1,aa\n2\n3,c,d\n4,"e"f\n5,bb\n', [3, 4, 5]),
    "ids.jsonl": (
        '{"input_ids": [97, 97]}\n{"input_ids": [-1]}\n{\n{"input_ids": [98, 98]}',
        [2, 3],
    ),
    "ids.parquet": (as_parquet([{"input_ids": [it, it]} for it in (97, -1, 98)]), [2]),
}


@pytest.mark.long_except("cut.jsonl", "ids.parquet")
@pytest.mark.parametrize("name", SPOILED)
def test_bad_records_are_refused_or_listed(driver, name):
    content, lines = SPOILED[name]
    message = driver.why_not("bytes", driver.write(name, content))
    assert f'{lines[0]} of "{name}"' in message
    assert "data.skip_bad_records=true" in message

    found = driver.records("bytes", name, skip_bad_records=True)
    assert [record["input_ids"] for record in found] == [[97, 97], [98, 98]]
    dropped = driver.dropped("bytes", name, skip_bad_records=True)
    assert [(it["file"], it["line"]) for it in dropped] == [(name, line) for line in lines]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", 'text\na\n"b\nc\n"d"\n'), ("a.csv", "txt\na\n"), ("a.json", f"[{A}, {{b, {B}]")],
)
def test_what_a_reader_cannot_get_past_is_never_skipped(driver, name, content):
    message = driver.why_not("bytes", driver.write(name, content), skip_bad_records=True)
    assert f'of "{name}"' in message
    assert "skip_bad_records" not in message


def test_empty_records_are_listed_also_from_the_cache(driver):
    rows = [{"question": "?", "answer": answer} for answer in ("!", None, "")]
    settings = {"eval": driver.write("b.jsonl", [{"text": " "}, {"text": "held"}])}
    first = driver.dropped("bytes", driver.write("a.jsonl", rows), **settings)
    assert first == [
        {"file": "a.jsonl", "line": 2, "reason": "has an empty answer"},
        {"file": "a.jsonl", "line": 3, "reason": "has an empty answer"},
        {"file": "b.jsonl", "line": 1, "reason": "has no text"},
    ]
    driver.environment["SLUICE_PYTHON"] = "absent"
    assert driver.dropped("bytes", "a.jsonl", **settings) == first
    assert "2 of 3 records" in driver.call("rows", "bytes", 200_000, "data.train=a.jsonl").stderr


@pytest.mark.long
def test_records_on_one_line_are_dropped_one_by_one(driver):
    chats = [{"prompt": "word " * count, "completion": "Yes."} for count in (1, 20, 2, 20)]
    file = driver.write("a.json", json.dumps(chats))
    assert "data.overlong=drop" in driver.why_not("bytes", file, sequence_length=40)
    for overlong, words in [("drop", "longer than a row"), ("truncate", "nothing left to train")]:
        settings = {"sequence_length": 40, "overlong": overlong}
        assert len(driver.records("bytes", file, **settings)) == 2
        dropped = driver.dropped("bytes", file, **settings)
        assert [words in it["reason"] for it in dropped] == [True, True]


def test_a_test_split_is_passed_over_aloud(driver):
    (driver.folder / "set").mkdir()
    for split in ("train", "test"):
        driver.write(f"set/{split}-00000-of-00001.parquet", as_parquet([{"text": split}]))
    done = driver.call("records", "bytes", 256, "data.train=set")
    assert bytes(json.loads(done.stdout)["input_ids"]) == b"train"
    assert "test-00000-of-00001.parquet" in done.stderr


@pytest.mark.long_except("columns0-*")
@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("columns", "targets"),
    [
        ({"assistant_masks": [0, 0, 0, 0, 1, 1]}, [-100, -100, -100, 15, 16, -100]),
        ({"completion_mask": [False] * 5 + [True]}, [-100, -100, -100, -100, 16, -100]),
        ({"seq_lengths": [3, 3]}, [12, 13, -100, 15, 16, -100]),
        ({"attention_mask": [1, 1, 2, 2, 3, 3]}, [12, -100, 14, -100, 16, -100]),
        (
            {"position_ids": [0, 1, 2, 0, 1, 2], "loss_mask": [0, 0, 1, 1, 1, 0]},
            [-100, 13, -100, 15, -100, -100],
        ),
    ],
)
def test_masks_and_boundaries_of_ids_are_obeyed(driver, name, columns, targets):
    ids = [11, 12, 13, 14, 15, 16]
    rows = [{"input_ids": ids} | columns]
    driver.write(name, rows if name.endswith(".jsonl") else as_parquet(rows))
    row = driver.output("rows", "bytes", 256, f"data.train={name}")
    assert json.loads(row) == {"tokens": ids, "targets": targets}
