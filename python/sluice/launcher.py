"""The `sluice` command of a wheel: it turns into the program that the wheel holds."""

import importlib.util
import os
import signal
import sys
from pathlib import Path

PROGRAM = Path(__file__).parent / "bin/sluice"
BAD_INPUT = 2


def library_folders() -> list[Path]:
    """LibTorch's and NVIDIA's, found without importing torch, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        print(f"error: {sys.executable} has no torch. Install Sluice with pip", file=sys.stderr)
        sys.exit(BAD_INPUT)
    torch = Path(spec.origin).parent
    return [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib"))]


def main() -> None:
    folders = [*map(str, library_folders()), os.environ.get("LD_LIBRARY_PATH")]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    os.environ.setdefault("SLUICE_PYTHON", sys.executable)
    os.environ["SLUICE_PACKAGE_ROOT"] = str(Path(__file__).parent.parent)
    # Python ignores these, and the program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # The same process, so a launcher's signals reach the rank itself.
    os.execv(PROGRAM, ["sluice", *sys.argv[1:]])
