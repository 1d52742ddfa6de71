"""The `sluice` command, in a process that has Python and so can run transformers' layers."""

import gc
import os
import signal
import sys
from pathlib import Path


def prepare_environment() -> None:
    """Sets what has to be set before a GPU is first used, or a tokenizer started."""
    # The reasons are in prepare_process(), in src/runtime/libtorch.cc.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("SLUICE_PYTHON", sys.executable)
    os.environ["SLUICE_PACKAGE_ROOT"] = str(Path(__file__).parent.parent)


def main(*arguments: str) -> None:
    prepare_environment()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # These make a million lasting objects. Collecting among them would take a third of the time.
    gc.disable()
    import transformers.modeling_utils

    import sluice._language.model  # noqa: F401
    from sluice import _engine

    gc.freeze()
    gc.enable()

    transformers.logging.set_verbosity_error()  # every rank would repeat its advice
    _engine.run_program(["sluice", *arguments])
