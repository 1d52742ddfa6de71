import contextlib
import fnmatch
import functools
import gc
import os
import subprocess
from pathlib import Path

import pytest

import warm

# Most of the tests' time goes into starting processes, and much of that into the page faults of a
# heap that grows in small steps. With these, every process that a test starts has fewer of them.
MALLOC = {"hugetlb": 1, "top_pad": 2**23, "mmap_threshold": 2**25, "trim_threshold": 2**26}
os.environ.setdefault(
    "GLIBC_TUNABLES", ":".join(f"glibc.malloc.{key}={value}" for key, value in MALLOC.items())
)


pytest.register_assert_rewrite("harness", "objectives", "oracle")


def pytest_configure(config):
    """The first pytest starts the servers of warm starts, for its workers too."""
    program = Path(os.environ.get("SLUICE_BINARY", config.rootpath / "build/bin/sluice"))
    is_settled = os.environ.keys() & {"SLUICE_PYTHON", "SLUICE_TEST_RELAYS"}
    if not is_settled and warm.module_of(program).exists():
        stack = contextlib.ExitStack()
        config.add_cleanup(stack.close)
        os.environ["SLUICE_TEST_RELAYS"] = stack.enter_context(warm.servers(program))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """torch and transformers make millions of objects, which the collector need never visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """Gives the mark `long` to the cases of a test that its `long_except` does not name."""
    cases = yield
    if isinstance(cases, list) and cases and (mark := cases[0].get_closest_marker("long_except")):
        by_id = {case.callspec.id: case for case in cases}
        matches = [fnmatch.filter(by_id, pattern) for pattern in mark.args]
        assert all(matches), f"{cases[0].originalname} lacks a case for one of {mark.args}"
        for name in by_id.keys() - set().union(*matches):
            by_id[name].add_marker("long")
    return cases


@pytest.fixture
def relays(request):
    """Their folder, if this test starts its programs warm."""
    marks = {mark.name for mark in request.node.iter_markers()}
    folder = os.environ.get("SLUICE_TEST_RELAYS")
    return Path(folder) if folder and "long" in marks and not marks & {"cold", "gpu"} else None


@pytest.fixture
def sluice(tmp_path_factory, relays):
    from harness import Sluice  # here, so that other tests need not wait for torch to load

    # A short path, because MPI makes sockets under it.
    return Sluice(tmp_path_factory.mktemp("s"), relays)


@pytest.fixture
def mount():
    """Makes a folder the mount point of an empty file system of 4 MiB."""
    folders = []

    def at(folder):
        folder.mkdir(parents=True)
        command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", folder]
        if subprocess.run(command, capture_output=True, check=False).returncode != 0:
            pytest.skip("mounting a small file system needs root")
        folders.append(folder)
        return folder

    yield at
    for folder in filter(os.path.ismount, folders):
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def small_disk(sluice, mount):
    return mount(sluice.folder / "disk")


@functools.cache
def is_on_the_hub(name):
    import huggingface_hub

    try:
        huggingface_hub.snapshot_download(name, allow_patterns="config.json")
    except huggingface_hub.errors.HfHubHTTPError as problem:
        if problem.response.status_code not in (403, 404):
            raise
        return False
    return True


def pytest_runtest_setup(item):
    if item.get_closest_marker("smollm") and not is_on_the_hub("HuggingFaceTB/SmolLM2-135M"):
        pytest.skip("this mirror of the hub lacks SmolLM2-135M")
    if item.get_closest_marker("gpu") and "SLUICE_TEST_REQUIRE_GPU" not in os.environ:
        pytest.skip("needs a GPU: run `make gpu-test`")
