"""Serves the outside runtimes from a process of its own, since they abort on some models."""

import os
import pickle
import sys

import numpy as np


class Tflm:
    def __init__(self, model):
        from tflite_micro.python.tflite_micro import runtime

        self.interpreter = runtime.Interpreter.from_bytes(model, arena_size=64 << 20)

    def step(self, inputs, outputs):
        for index, x in enumerate(inputs):
            self.interpreter.set_input(x, index)
        self.interpreter.invoke()
        return [np.array(self.interpreter.get_output(index)) for index in range(outputs)]


class Litert:
    resolver = "BUILTIN_REF"

    def __init__(self, model):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        resolver = getattr(OpResolverType, self.resolver)
        self.interpreter = Interpreter(model_content=model, experimental_op_resolver_type=resolver)
        self.interpreter.allocate_tensors()

    def step(self, inputs, outputs):
        for details, x in zip(self.interpreter.get_input_details(), inputs, strict=True):
            self.interpreter.set_tensor(details["index"], x)
        self.interpreter.invoke()
        return [self.interpreter.get_tensor(d["index"]) for d in self.interpreter.get_output_details()]


class Xnnpack(Litert):
    resolver = "AUTO"


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while True:
        try:
            runtime, model, samples, outputs = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        try:
            interpreter = {"tflm": Tflm, "litert": Litert, "xnnpack": Xnnpack}[runtime](model)
            reply = [interpreter.step(sample, outputs) for sample in samples]
        except Exception as error:
            reply = f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
