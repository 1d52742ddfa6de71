"""Runs tests/data/data_driver.cc, which is built beside the trainer."""

import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from huggingface_hub.constants import HF_HOME
from tokenizers import Tokenizer, models, pre_tokenizers

import warm

CHECKOUT = Path(__file__).resolve().parents[2]
TRAINER = Path(os.environ.get("SLUICE_BINARY", CHECKOUT / "build/bin/sluice"))


def overrides(file: object, settings: dict[str, object]) -> list[str]:
    settings = {"train": file, "pack": False} | settings
    return [f"data.{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


@dataclass
class Driver:
    folder: Path
    program: Path = field(default_factory=lambda: TRAINER.resolve().with_name("data_driver"))
    environment: dict[str, str] = field(default_factory=lambda: dict(os.environ))

    def call(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.program, *map(str, arguments)],
            cwd=self.folder,
            env=self.environment | {"XDG_CACHE_HOME": str(self.folder / "cache")},
            capture_output=True,
            text=True,
            timeout=600,
        )

    def output(self, *arguments: object) -> str:
        done = self.call(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def refusal(self, *arguments: object) -> str:
        done = self.call(*arguments)
        assert done.returncode == 2, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr

    def records(self, tokenizer: object, file: object, **settings: object) -> list[dict]:
        """The input_ids and labels of each record. Settings are keys of the data section."""
        lines = self.output("records", tokenizer, 200_000, *overrides(file, settings))
        return list(map(json.loads, lines.splitlines()))

    def dropped(self, tokenizer: object, file: object, **settings: object) -> list[dict]:
        """The lines of dropped.jsonl."""
        lines = self.output("dropped", tokenizer, 200_000, *overrides(file, settings))
        return list(map(json.loads, lines.splitlines()))

    def why_not(self, tokenizer: object, file: object, **settings: object) -> str:
        return self.refusal("records", tokenizer, 200_000, *overrides(file, settings))

    def write(self, name: str, content: bytes | str | list[dict]) -> str:
        """Records become JSON Lines."""
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (self.folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    def ids(self, tokenizer: object, *files: object) -> list[list[int]]:
        """The ids of each record in the files."""
        train = "data.train=" + json.dumps(list(map(str, files)))
        whole_records = ["data.pack=false", "data.sequence_length=16000000"]
        rows = self.output("rows", tokenizer, 200_000, train, *whole_records)
        return [json.loads(row)["tokens"] for row in rows.splitlines()]


@pytest.fixture
def driver(tmp_path: Path, relays: Path | None) -> Driver:
    # Moving XDG_CACHE_HOME would move the hub's cache too, and every test would download again.
    driver = Driver(tmp_path)
    driver.environment["HF_HOME"] = HF_HOME
    if relays:
        driver.environment |= warm.VARIABLES | {"SLUICE_PYTHON": str(relays / "python")}
    return driver


@pytest.fixture
def word_tokenizer(tmp_path: Path) -> Path:
    """A folder whose tokenizer has the ids 0 to 3 for <end>, <unknown>, a and b."""
    vocabulary = {"<end>": 0, "<unknown>": 1, "a": 2, "b": 3}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = tmp_path / "words"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    return folder
