"""Serves Vela from one process that forks for each model, since starting Python costs more than compiling."""

import functools
import os
import pickle
import signal
import sys

from ethosu import regor
from ethosu.vela import vela

TIME_LIMIT = 120
"""In seconds of CPU time."""


@functools.cache
def settings(accelerator):
    """What Vela's command line passes to its compiler by default."""
    calls = []
    vela.process_regor = lambda arch, path, *arguments: calls.append(arguments[:3])
    vela.main([f"--accelerator-config={accelerator}", "model.tflite"])
    return calls[0]


def compile_in_child(model, accelerator):
    name, system, options = settings(accelerator)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, TIME_LIMIT)
            with open(writer, "wb") as pipe:
                pipe.write(regor.compile(name, model, "TFLITE", system, options=options).model)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    with open(reader, "rb") as pipe:
        compiled = pipe.read()
    return os.waitpid(child, 0)[1], compiled


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    while True:
        try:
            request = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        pickle.dump(compile_in_child(*request), replies)
        replies.flush()


if __name__ == "__main__":
    serve()
