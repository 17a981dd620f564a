"""Serves TOSA's reference model. It runs in the environment of `tosa-tools`, which has an older NumPy."""

import os
import pickle
import sys

import numpy as np
from tosa_tools import tosa_reference_model as reference


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        try:
            model, inputs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            arrays = [np.frombuffer(data, dtype).reshape(shape) for data, dtype, shape in inputs]
            outputs, status = reference.run(model, arrays, tosa_level="EIGHTK")
            valid = status == reference.GraphStatus.TOSA_VALID
            reply = [y.tobytes() for y in outputs] if valid else status.name
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
