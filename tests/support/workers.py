"""Processes that answer pickled requests until the tests end."""

import atexit
import contextlib
import os
import subprocess


def start_worker(command, **variables):
    worker = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env={**os.environ, **variables}
    )
    atexit.register(_stop, worker)
    return worker


def _stop(worker):
    # One that died leaves a request unsent, which closing tries to flush.
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
