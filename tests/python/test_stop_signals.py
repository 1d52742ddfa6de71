"""A stop signal never leaves a reward's process waiting for ever."""

import subprocess
import sys

FORKS_AND_TERMINATES = """
import multiprocessing, os, signal, time
from sluice._rewards.stop_signals import StopSignals

os.register_at_fork(after_in_child=lambda: time.sleep(0.3))  # as on a busy machine
StopSignals()
worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
worker.start()
worker.terminate()
worker.join()
assert worker.exitcode == -signal.SIGTERM, worker.exitcode
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
"""

SIGNALS_ANOTHER_THREAD = """
import signal, threading
from sluice._rewards.stop_signals import StopSignals

calls = []
def call():
    calls.append(1)
    if len(calls) == 1:
        threading.Timer(0.1, signal.raise_signal, [signal.SIGTERM]).start()
        threading.Event().wait()

StopSignals().undisturbed(call)
assert len(calls) == 2
"""


def test_a_call_that_waits_for_a_lock_is_begun_again():
    subprocess.run([sys.executable, "-c", SIGNALS_ANOTHER_THREAD], check=True, timeout=60)


def test_a_worker_can_be_terminated_as_soon_as_it_is_forked():
    subprocess.run([sys.executable, "-c", FORKS_AND_TERMINATES], check=True)
