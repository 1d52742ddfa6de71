import os
import subprocess
import sysconfig
import venv

import pytest

import harness


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """Makes the harness run the installed command, and returns its site-packages."""
    root = tmp_path / "environment"
    venv.create(root, with_pip=True)
    wheel = os.environ["SLUICE_WHEEL"]
    subprocess.run([root / "bin/pip", "install", "--no-deps", "--no-index", wheel], check=True)
    (packages,) = root.glob("lib/python*/site-packages")
    # Its dependencies are gigabytes, so it borrows ours.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    monkeypatch.setattr(harness, "PROGRAM", root / "bin/sluice")
    return packages
