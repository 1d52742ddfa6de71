"""Every kind of file gives the records that were put in it, or the cause why not."""

import csv
import gzip
import io
import json

import numpy
import pyarrow
import pytest
from pyarrow import parquet

from sluice._data import json_file, parquet_file
from sluice._data.source import MAX_RECORD_BYTES, Source
from sluice._data.text_file import TextFile

ROWS = [
    {"question": 'Is "a, b; c"\ta list?', "answer": "Yes:\nnaïve 水 🙂"},
    {"question": "text", "answer": "42"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def exchange(question, answer):
    """As docs/chats.md spells the plain template, in bytes."""
    context, trained = f"User:\n{question}\n\nAssistant:\n".encode(), f"{answer}\n\n".encode()
    return {"input_ids": [*context, *trained], "labels": [-100] * len(context) + [*trained]}


def table(header=("question", "answer"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue()


def as_parquet(rows):
    sink = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), sink, row_group_size=1)
    return sink.getvalue()


def as_npy(array):
    sink = io.BytesIO()
    numpy.save(sink, array)
    return sink.getvalue()


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def test_all_ways_to_save_records_give_the_same(driver):
    files = {
        "lines.jsonl": LINES,
        "windows.jsonl": "\ufeff\r\n" + LINES.replace("\n", "\r\n\r\n"),
        "no-extension": LINES,
        "array.json": json.dumps(ROWS),
        "indented.json": json.dumps(ROWS, indent=2).encode("utf-16"),
        "numbers.json": json.dumps([ROWS[0], ROWS[1] | {"answer": 42}]),
        "lines.jsonl.gz": gzip.compress(LINES.encode()),
        "lines.zst": zstd(LINES),
        "plain.csv": table(),
        "titled.csv": "Exported,today\n" + table(),
        "tabs.tsv": table(delimiter="\t").encode("utf-16"),
        "excel.csv": "\ufeffsep=;\nMy data;;\n;;\n" + table((" Question", "ANSWER"), delimiter=";"),
        "quoted.csv.gz": gzip.compress(table(quoting=csv.QUOTE_ALL).encode() + b"\n,\n"),
        "excel-unicode.txt": table(delimiter="\t").encode("utf-16"),
        "excel-tabs.txt": "My data\t\n\n" + table(delimiter="\t"),
        "commas.txt.gz": gzip.compress(table().encode()),
        "joined.jsonl.gz": b"".join(map(gzip.compress, LINES.encode().splitlines(keepends=True))),
        "padded.jsonl.gz": gzip.compress(LINES.encode()) + bytes(512),
        "misnamed.jsonl": gzip.compress(LINES.encode("utf-32")),
        "table.parquet": as_parquet([row | {"image": b"\0"} for row in ROWS]),
    }
    found = driver.records("bytes", [driver.write(*file) for file in files.items()])
    expected = [exchange(**row) for row in ROWS]
    for at, name in enumerate(files):
        assert found[2 * at : 2 * at + 2] == expected, name
    assert len(found) == 2 * len(files)


def test_all_ways_to_save_text_give_the_same(driver):
    text = "naïve 水\nline, two"
    files = {
        "a.txt": text,
        "b.txt": text.replace("\n", "\r\n").encode("utf-16"),
        "c.txt.gz": gzip.compress(text.encode()),
        "d.zst": zstd(text),
        "e.jsonl": [{"id": 1, "Text": text}],
        "f.csv": f'text\n"{text}"\n',
    }
    found = driver.ids("bytes", *(driver.write(*file) for file in files.items()))
    assert found == [[*text.encode()]] * len(files)


@pytest.mark.parametrize("text", ["Name\tAge\nAl\t3\n", "images, text, video\n", "text\na\n"])
def test_prose_is_no_table_without_a_header_of_known_columns(driver, text):
    files = [driver.write("a.txt", text), driver.write("b.txt", text.encode("utf-16"))]
    assert driver.ids("bytes", *files) == [[*text.encode()]] * 2
    assert "is plain text" in driver.why_not("bytes", files, columns={"prompt": "absent"})


def test_all_formats_give_the_same(driver):
    question, answer = {"role": "user", "content": "Q\n\nI"}, {"role": "assistant", "content": "A"}
    wrong = answer | {"content": "B"}
    parts = [{"type": "text", "text": "Q\n\n"}, {"type": "text", "text": "I"}]
    records = [
        {"messages": [question, answer]},
        {"messages": [question | {"content": parts}, answer], "prompt": "unused"},
        {"conversations": [{"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q", "input": "I", "output": "A"},
        {"instruction": "Q\n\nI", "input": "", "response": "A"},
        {"prompt": "Q\n\nI", "completion": "A"},
        {"prompt": [question], "completion": [answer]},
        {"prompt": "Q\n\nI", "chosen": "A", "rejected": "B"},
        {"chosen": [question, answer], "rejected": [question, wrong]},
    ]
    files = [driver.write(f"{at}.jsonl", [record]) for at, record in enumerate(records)]
    files.append(driver.write("nested.parquet", as_parquet([{"messages": [question, answer]}])))
    assert driver.records("bytes", files) == [exchange("Q\n\nI", "A")] * len(files)


@pytest.mark.long
def test_settings_resolve_other_names_and_ambiguity(driver):
    file = driver.write("a.jsonl", [{"text": "T", "prompt": "P", "completion": "C", "Reply": "R"}])
    assert "several formats: text, completion. Set data.format" in driver.why_not("bytes", file)
    assert driver.records("bytes", file, format="completion") == [exchange("P", "C")]
    assert driver.records("bytes", file, columns={"completion": "reply"}) == [exchange("P", "R")]
    assert "data.columns.system" in driver.why_not("bytes", file, columns={"system": "absent"})


def test_ids_are_taken_from_arrays_and_tables(driver):
    ids = numpy.array([[1, 300, 2], [127, 0, 5]])
    files = [driver.write(f"{type_}.npy", as_npy(ids.astype(type_))) for type_ in ("<u2", ">i8")]
    files.append(driver.write("a.parquet", as_parquet([{"input_ids": row} for row in ids])))
    files.append(driver.write("flat.npy", as_npy(ids.flatten())))
    assert driver.ids("bytes", *files) == [*ids.tolist() * 3, ids.flatten().tolist()]


GOOD = '{"text": "a"}\n'
REFUSALS = {
    "cut.jsonl": (GOOD + '\n{"text": "b\n' + GOOD, 'line 3 of "cut.jsonl" is not valid JSON'),
    "cut.json": ("[\n" + GOOD, "within an array"),
    "stray.jsonl": (GOOD + '{"txt": "b"}', "line 2 of \"stray.jsonl\" has the column(s) 'txt'"),
    "list.jsonl": (GOOD + '{"text": [1]}', 'line 2 of "list.jsonl" has [1] as its text'),
    "half.jsonl": (GOOD + r'{"text": "\ud83d"}', 'line 2 of "half.jsonl" has half of a character'),
    "role.jsonl": ('{"messages": [{"role": "usr", "content": "a"}]}', "the role 'usr'"),
    "mark.jsonl": (r'{"prompt": "\ufdd0a\ufdd1", "completion": "b"}', "noncharacters"),
    "two.jsonl": ('{"prompt": "a", "question": "b", "answer": "c"}', "Set data.columns.prompt"),
    "names.csv": ("Title\nq;a\n1;2\n", "the column(s) 'q', 'a'; expected"),
    "cell.csv": ("kind,body\ntext,a\ncode,b\n", "the column(s) 'kind', 'body'; expected"),
    "comma.csv": ('question,answer\n"a\nb",c\nd,e,f\n', 'line 4 of "comma.csv" has 3 cell(s)'),
    "quote.csv": ('question,answer\n"a,b\nc,d\n', 'line 2 of "quote.csv" has a stray quote'),
    "latin.csv": ("text\na\ncafé\n".encode("latin-1"), 'line 3 of "latin.csv" is not UTF-8'),
    "latin.txt.gz": (gzip.compress(b"a\ncaf\xe9"), 'line 2 of "latin.txt.gz" is not UTF-8'),
    "binary.gz": (gzip.compress(bytes(9)), "unpacks to binary data"),
    "cut.jsonl.gz": (gzip.compress(GOOD.encode())[:-9], "cut short"),
    "cut.jsonl.zst": (zstd(GOOD * 9)[:-2], "cut short"),
    "cut.parquet": (as_parquet(ROWS)[:-9], "cut short"),
    "id.parquet": (as_parquet([{"input_ids": [1]}, {"input_ids": [-1]}]), "row 2 of"),
    "id.npy": (as_npy(numpy.array([[1, 2], [3, -4]], "i1")), "has -4 at [1, 1]"),
    "cut.npy": (as_npy(numpy.arange(9))[:-1], "cut short"),
    "pickle.npy": (as_npy(numpy.array([[1], [2, 3]], object)), "expected integers"),
    "fortran.npy": (as_npy(numpy.ones((2, 3), int).T), "Fortran order"),
}


@pytest.mark.long_except("cut.jsonl", "cell.csv")
@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_name_the_place_and_the_cause(driver, name):
    content, words = REFUSALS[name]
    assert words in driver.why_not("bytes", driver.write(name, content))


@pytest.mark.long
@pytest.mark.parametrize(("name", "start"), [("a.json", '[\n{"text": "'), ("a.csv", "text\n")])
def test_an_endless_record_is_refused(driver, name, start):
    driver.write(name, start + "a" * (MAX_RECORD_BYTES + 1))
    assert f'line 2 of "{name}" is over the limit of 64 MiB' in driver.why_not("bytes", name)


def test_large_rows_of_parquet_are_read_a_few_at_a_time(tmp_path):
    path = tmp_path / "a.parquet"
    table = pyarrow.table({"text": [f"{row:8}" * (1 << 15) for row in range(64)]})
    parquet.write_table(table, path, use_dictionary=False, write_batch_size=1)
    before = pyarrow.total_allocated_bytes()
    with path.open("rb") as file:
        rows = parquet_file.read(Source(0, "parquet", path), file, list)
        held = [pyarrow.total_allocated_bytes() - before for _ in rows]
    assert len(held) == 64
    assert max(held) < table.nbytes / 3


def test_json_may_be_cut_into_blocks_anywhere(monkeypatch, tmp_path):
    records = [{"a": [-1.5e-3, True, None, float("-inf")], "b": '🙂"\\\n'}, {}, {"c": {"d": "]"}}]
    text = json.dumps(records, indent=1)
    path = tmp_path / "a.json"
    path.write_text(text)
    lines = [at for at, line in enumerate(text.splitlines(), 1) if line.startswith(" {")]
    for block in range(1, len(text)):
        monkeypatch.setattr(json_file, "BLOCK_CHARACTERS", block)
        with path.open("rb") as file:
            found = list(json_file.read(TextFile(Source(0, "json", path), file)))
        assert [record.values for record in found] == records
        assert [record.line for record in found] == lines
