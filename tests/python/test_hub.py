"""What is fetched from the hub, with the real client against a small hub on this machine."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

COMMIT = "0" * 40
TOKEN = "hf_test"
DESCRIPTION = ["config.json", "tokenizer.json"]
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEX = "model.safetensors.index.json"
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
CLUTTER = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "modeling.py"]
REPOSITORIES = {
    "single": [*DESCRIPTION, *CLUTTER, "model.safetensors"],
    "sharded": [*DESCRIPTION, *CLUTTER, *SHARDS, INDEX],
    "pickled": [*DESCRIPTION, *CLUTTER],
    "gated": DESCRIPTION,
    "adapter": [*ADAPTER, "adapter_model.bin"],
}


def content_of(name: str) -> bytes:
    index = {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    return (json.dumps(index) if name == INDEX else name).encode()


def etag_of(name: str) -> str:
    return hashlib.sha1(content_of(name)).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.path.partition("?")[0]
        _, owner, repository, *rest = path.removeprefix("/api/models").split("/")
        files = REPOSITORIES.get(repository)
        if files is None:
            self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif repository == "gated" and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        elif rest[:1] == ["resolve"]:
            name = "/".join(rest[2:])
            self.answer(200, content_of(name), {"X-Repo-Commit": COMMIT, "ETag": etag_of(name)})
        elif rest[:1] == ["tree"]:
            tree = [
                {"type": "file", "path": name, "size": len(content_of(name)), "oid": etag_of(name)}
                for name in files
            ]
            self.answer(200, json.dumps(tree).encode(), {})
        else:
            self.answer(
                200, json.dumps({"id": f"{owner}/{repository}", "sha": COMMIT}).encode(), {}
            )

    do_HEAD = do_GET

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


@pytest.fixture(autouse=True)
def hub(driver):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        driver.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(driver.folder / "home"),
        }
        yield server
        server.shutdown()


def fetched(driver, name, files):
    folder = Path(driver.output("locate", name, files))
    assert folder.is_relative_to(driver.folder / "home")
    return {str(path.relative_to(folder)) for path in folder.rglob("*")}


def test_fetches_only_what_is_needed(driver):
    assert fetched(driver, "a/single", "description") == {*DESCRIPTION}
    assert fetched(driver, "a/single", "all") == {*DESCRIPTION, "model.safetensors"}
    assert fetched(driver, "a/sharded", "all") == {*DESCRIPTION, *SHARDS, INDEX}
    assert fetched(driver, "a/adapter", "all") == {*ADAPTER}


@pytest.mark.long
def test_offline_uses_the_cache_and_says_what_it_lacks(driver):
    online = fetched(driver, "a/sharded", "all")
    fetched(driver, "a/single", "description")
    driver.environment["HF_HUB_OFFLINE"] = "1"
    assert fetched(driver, "a/sharded", "all") == online
    assert "HF_HUB_OFFLINE is set" in driver.refusal("locate", "a/single", "all")


@pytest.mark.long
def test_what_was_fetched_is_used_without_a_request(driver, hub):
    online = fetched(driver, "a/sharded", "all")
    assert hub.requests
    hub.requests.clear()
    assert fetched(driver, "a/sharded", "all") == online
    assert hub.requests == []


def test_a_gated_model_needs_the_token(driver):
    assert "HF_TOKEN" in driver.refusal("locate", "a/gated", "description")
    driver.environment["HF_TOKEN"] = TOKEN
    assert fetched(driver, "a/gated", "description") == {*DESCRIPTION}


def test_pickled_weights_are_refused(driver):
    assert "save_pretrained" in driver.refusal("locate", "a/pickled", "all")


def test_a_mistyped_path_is_reported_as_one(driver):
    (driver.folder / "models/llama").mkdir(parents=True)
    assert driver.output("locate", "models/llama", "all") == "models/llama"
    ambiguous = driver.refusal("locate", "models/lama", "all")
    assert 'Did you mean "models/llama"?' in ambiguous
    assert "no such model" in ambiguous
    for path in ["./models/lama", "models/llama/x", "models/config.json"]:
        assert "hub" not in driver.refusal("locate", path, "all")
