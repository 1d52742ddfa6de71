"""How the trainer finds and runs the package."""

import shutil
import sys
import venv
from pathlib import Path

import pytest

import sluice

pytestmark = pytest.mark.cold


@pytest.fixture(autouse=True)
def _text(driver):
    (driver.folder / "a.txt").write_text("a b")


def test_needs_no_variables_and_ignores_modules_in_the_working_folder(driver, word_tokenizer):
    driver.environment = {}
    for name in ["sluice.py", "tokenizers.py", "json.py"]:
        (driver.folder / name).write_text("raise SystemExit('shadowed')")
    assert driver.ids(word_tokenizer, "a.txt") == [[2, 3, 0]]


@pytest.mark.long
def test_file_names_stay_file_names(driver, word_tokenizer):
    name = '--it\'s $(a) "b";\né.txt'
    (driver.folder / name).write_text("b a")
    assert driver.ids(word_tokenizer, name) == [[3, 2, 0]]


def test_the_locale_has_no_bearing_on_text(driver):
    driver.environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    file = driver.write("a.jsonl", [{"übrig": "é"}])
    (record,) = driver.records("bytes", file, columns={"text": "übrig"})
    assert bytes(record["input_ids"]) == "é".encode()


@pytest.mark.long
def test_a_bundle_uses_its_own_package_whose_prints_do_no_harm(driver, word_tokenizer):
    bundle = driver.folder / "bundle"
    shutil.copytree(Path(sluice.__file__).parent, bundle / "python/sluice")
    (bundle / "python/sluice/__init__.py").write_text("print('from the bundle', flush=True)")
    (bundle / "bin").mkdir()
    driver.program = shutil.copy(driver.program, bundle / "bin/sluice")
    done = driver.call("rows", word_tokenizer, 4, "data.train=a.txt")
    assert done.stdout == '{"tokens":[2,3,0],"targets":[3,0,-100]}\n'
    assert done.stderr == "from the bundle\n"


def test_prepared_data_needs_no_python(driver, word_tokenizer):
    first = driver.ids(word_tokenizer, "a.txt")
    driver.environment["SLUICE_PYTHON"] = str(driver.folder / "absent")
    assert driver.ids(word_tokenizer, "a.txt") == first


def test_names_a_missing_package(driver, word_tokenizer):
    venv.create(driver.folder / "bare", symlinks=True)
    driver.environment = {"SLUICE_PYTHON": str(driver.folder / "bare/bin/python")}
    message = driver.refusal("rows", word_tokenizer, 4, "data.train=a.txt")
    assert "lacks the package jinja2" in message


@pytest.mark.long
def test_the_signal_to_save_does_not_end_it(driver, word_tokenizer):
    signalled = driver.folder / "python"
    signalled.write_text(
        f"#!{sys.executable}\nimport os, signal, sys\nos.kill(os.getpid(), signal.SIGUSR1)\n"
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    signalled.chmod(0o755)
    driver.environment["SLUICE_PYTHON"] = str(signalled)
    assert driver.ids(word_tokenizer, "a.txt") == [[2, 3, 0]]


def test_an_interpreter_that_dies_is_a_failure_and_caches_nothing(driver, word_tokenizer):
    driver.environment["SLUICE_PYTHON"] = "false"
    done = driver.call("rows", word_tokenizer, 4, "data.train=a.txt")
    assert done.returncode == 1
    assert "with status 1" in done.stderr
    assert list((driver.folder / "cache/sluice").iterdir()) == []
