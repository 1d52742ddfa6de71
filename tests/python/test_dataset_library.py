"""Hub data sets and save_to_disk folders. The hub is a small one on this machine."""

import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sluice._data.errors import InputError

COMMIT = "0" * 40
CARD = """---
configs:
- {config_name: north, data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]}
- {config_name: south, data_files: [{split: train, path: b.jsonl}]}
---
"""
REPOSITORIES = {
    "canals": {"README.md": CARD, "a.jsonl": '{"text": "up"}\n' * 4, "b.jsonl": '{"text": "no"}\n'},
    "scripted": {"README.md": "A card", "scripted.py": "open('it-ran', 'w')"},
}


@pytest.fixture
def datasets():
    import datasets  # here, because it takes seconds

    return datasets


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """Saves a data set, and gives the records of the file that Sluice makes of it."""
    from pyarrow import parquet

    from sluice._data import channel, dataset_file, dataset_library

    monkeypatch.setattr(channel, "progress", lambda *_: None)

    def records(dataset, split="", key="data.train"):
        dataset.save_to_disk(tmp_path / "saved")
        table = dataset_library.open_split(str(tmp_path / "saved"), "", split, key, is_saved=True)
        path = dataset_file.write(table, tmp_path / "cache" / "stem")
        assert list(path.parent.iterdir()) == [path]
        assert path.stat().st_mode & 0o077 == 0
        if path.suffix == ".parquet":
            return parquet.read_table(path).to_pylist()
        return list(map(json.loads, path.read_text().splitlines()))

    return records


def with_splits(datasets, **texts):
    return datasets.DatasetDict(
        {name: datasets.Dataset.from_dict({"text": list(it)}) for name, it in texts.items()}
    )


@pytest.mark.parametrize(
    ("key", "split", "expected"),
    [
        ("data.train", "", "abcde"),
        ("data.eval", "", "v"),
        ("data.train", "train[:40%]", "ab"),
        ("data.eval", "train[-1:]+test", "et"),
    ],
)
def test_the_split_is_the_one_named_or_else_the_keys_own(datasets, stored, key, split, expected):
    found = stored(with_splits(datasets, test="t", train="abcde", validation="v"), split, key)
    assert "".join(it["text"] for it in found) == expected


@pytest.mark.parametrize(
    ("only", "key", "split", "message"),
    [
        ("test", "data.train", "", "no train split, only test"),
        ("train", "data.eval", "", "no validation or test split, only train"),
        ("train", "data.train", "trian", "Expected one of train"),
        ("train", "data.train", "train[half]", r"such as train\[:20%\]"),
        ("train", "data.train", "train[:0]", "no rows"),
    ],
)
def test_no_other_split_stands_in(datasets, stored, only, key, split, message):
    with pytest.raises(InputError, match=message):
        stored(with_splits(datasets, **{only: "ab"}), split, key)


def test_a_formats_name_does_not_stand_for_the_working_folder():
    from sluice._data.dataset_library import open_split

    with pytest.raises(InputError, match="json is a file format"):
        open_split("json", "", "", "data.train", is_saved=False)


def test_a_class_becomes_its_name_unless_it_may_be_a_verdict(datasets, stored):
    def labelled(**columns):
        rows = datasets.Dataset.from_dict(columns | {"label": [1, 0, -1]})
        found = stored(rows.cast_column("label", datasets.ClassLabel(names=["bad", "good"])))
        return [it["label"] for it in found]

    assert labelled(text=list("abc")) == ["good", "bad", None]
    assert labelled(prompt=list("abc"), completion=list("def")) == [1, 0, -1]


@pytest.mark.parametrize("has_json", [False, True])
def test_images_and_json_come_out_as_the_readers_take_them(datasets, stored, tmp_path, has_json):
    import PIL.Image

    from sluice._data.images import Image

    picture = io.BytesIO()
    PIL.Image.new("RGB", (2, 2), "red").save(picture, "PNG")
    contents = [[{"type": "image"}], {"to": None}, "12 locks"] if has_json else ["12"]
    row = {"messages": [{"role": "user", "content": it} for it in contents]}
    text = datasets.Value("string")
    message = {"role": text, "content": datasets.Json() if has_json else text}
    features = {"messages": datasets.List(message), "images": datasets.List(datasets.Image())}
    rows = [row | {"images": [{"bytes": picture.getvalue()}]}]
    (found,) = stored(datasets.Dataset.from_list(rows, datasets.Features(features)))
    assert found["messages"] == row["messages"]
    assert Image.find(found["images"][0], tmp_path).content == picture.getvalue()


@pytest.mark.long
def test_a_folder_is_read_once_and_again_when_it_has_changed(datasets, driver):
    def save(ids):
        datasets.Dataset.from_dict({"input_ids": ids}).save_to_disk(driver.folder / "saved")

    save([[1, 2], [3, 4]])
    assert driver.ids("bytes", "saved@train[1:]") == [[3, 4]]
    python = driver.environment.copy()
    driver.environment["SLUICE_PYTHON"] = "/bin/false"
    assert driver.ids("bytes", "saved@train[1:]") == [[3, 4]]
    driver.environment = python
    save([[1, 2], [5, 6]])
    assert driver.ids("bytes", "saved@train[1:]") == [[5, 6]]


def test_a_missing_library_and_a_malformed_entry_are_explained(driver):
    assert "expected hf:NAME[:CONFIG][@SPLIT]" in driver.why_not("bytes", "hf:@train")
    driver.write("sitecustomize.py", "import sys; sys.modules['datasets'] = None")
    driver.environment["PYTHONPATH"] = str(driver.folder)
    assert "pip install 'sluice[datasets]'" in driver.why_not("bytes", "hf:river/canals")


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api").removeprefix("/datasets")
        _, owner, name, *rest = path.split("/")
        files = {it: text.encode() for it, text in REPOSITORIES.get(name, {}).items()}
        tree = [
            {"type": "file", "path": it, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for it, data in files.items()
        ]
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b""
        if not files:
            status, headers["X-Error-Code"] = 404, "RepoNotFound"
        elif rest[:1] == ["resolve"] and rest[2] in files:
            body = files[rest[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif rest[:1] == ["resolve"] or rest[2:]:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        elif rest[:1] in (["tree"], ["paths-info"]):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            body = json.dumps(tree).encode()
        else:
            body = json.dumps({"id": f"{owner}/{name}", "sha": COMMIT}).encode()
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.long
def test_a_hub_data_set_is_fetched_and_none_of_its_code_is_run(driver, hub):
    driver.environment |= {"HF_ENDPOINT": hub, "HF_HOME": str(driver.folder / "hf")}
    driver.environment |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    assert driver.ids("bytes", "hf:river/canals:north@train[:50%]") == [list(b"up")] * 2
    assert "several configs: ['north', 'south']" in driver.why_not("bytes", "hf:river/canals")
    assert "needs a loading script" in driver.why_not("bytes", "hf:river/scripted")
    assert not (driver.folder / "it-ran").exists()
