"""Inference beside LiteRT. Every contender takes a NumPy array and gives one back."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import flatbuffers
import jax
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from speed_timing import CORES, geometric_mean, heading, in_turns, milliseconds, row, spread

from qjax import Graph, export
from qjax.graph import Node
from qjax.native import library

TINY = {
    "Autoencoder": "mlperf_ad_autoencoder_int8",
    "DS-CNN": "mlperf_kws_dscnn_int8",
    "ResNet-8": "mlperf_resnet8_int8",
    "MobileNetV1": "mlperf_vww_mobilenetv1_int8",
}
MODELS = {**TINY, "MobileNetV2": "coral_mobilenetv2_224_int8"}


def path_of(zoo: Path, name: str) -> Path:
    return zoo / f"{MODELS[name]}.tflite"


def random_batch(graph: Graph, batch: int) -> np.ndarray:
    (tensor,) = graph.inputs
    return np.random.default_rng(0).integers(0, 256, (batch, *tensor.shape[1:]), np.uint8).view(tensor.dtype)


def ours(graph: Graph, x: np.ndarray, backend: str | None = None) -> Callable[[], np.ndarray]:
    function = jax.jit(graph.replace())
    # Only Python sees the change. XLA's threads read the real environment, and crash if it changes under them.
    with mock.patch.object(os, "environ", {**os.environ, "QJAX_BACKEND": backend or library.backend()}):
        function(x)
    return lambda: np.asarray(function(x))


def with_any_batch(path: Path) -> bytes:
    """The file, with -1 wherever a reshape spells out a batch of 1."""
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    (subgraph,) = model.subgraphs
    for operator in subgraph.operators:
        code = model.operatorCodes[operator.opcodeIndex]
        if max(code.builtinCode, code.deprecatedBuiltinCode) == schema.BuiltinOperator.RESHAPE:
            buffer = model.buffers[subgraph.tensors[operator.inputs[1]].buffer]
            buffer.data = np.array([-1, *subgraph.tensors[operator.outputs[0]].shape[1:]], np.int32).view(
                np.uint8
            )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def litert(model: bytes, x: np.ndarray, **options: object) -> Callable[[], np.ndarray]:
    interpreter = Interpreter(model_content=model, **options)
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    interpreter.resize_tensor_input(source, x.shape)
    interpreter.allocate_tensors()

    def run() -> np.ndarray:
        interpreter.set_tensor(source, x)
        interpreter.invoke()
        return interpreter.get_tensor(result)

    return run


def against_xnnpack(zoo: Path) -> None:
    counts = sorted({1, CORES, *(2**power for power in range(CORES.bit_length()))})
    for batch in (64, 1):
        heading(
            f"Inference at batch {batch}",
            "Model",
            "qjax, ms",
            "XNNPACK, ms",
            "Its threads",
            "Speed over XNNPACK's",
        )
        ratios = []
        for name in MODELS:
            graph, model = export.load(path_of(zoo, name)), with_any_batch(path_of(zoo, name))
            x = random_batch(graph, batch)
            peers = {str(count): litert(model, x, num_threads=count) for count in counts}
            seconds = in_turns({"qjax": ours(graph, x), **peers})
            best = min(peers, key=lambda count: float(np.median(seconds[count])))
            ratios.append(seconds[best] / seconds["qjax"])
            row(name, milliseconds(seconds["qjax"]), milliseconds(seconds[best]), best, spread(ratios[-1]))
        row("Geometric mean", "", "", "", spread(geometric_mean(ratios)))


def reference_kernels(model: bytes, x: np.ndarray) -> Callable[[], np.ndarray]:
    return litert(model, x, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)


def check_equal(name: str, result: np.ndarray, reference: np.ndarray) -> None:
    if not np.array_equal(result, reference):
        raise SystemExit(f"{name}: qjax and the reference kernels give different integers")


def against_reference(zoo: Path) -> None:
    """LiteRT's reference kernels are its only exact ones."""
    heading(
        "Speed over LiteRT's reference kernels at batch 64", "Model", "Reference, ms", "Native", "XLA alone"
    )
    ratios: dict[str, list[np.ndarray]] = {"native": [], "xla": []}
    for name in TINY:
        graph = export.load(path_of(zoo, name), arithmetic="litert")
        x = random_batch(graph, 64)
        reference = reference_kernels(with_any_batch(path_of(zoo, name)), x)
        contenders = {"native": ours(graph, x), "xla": ours(graph.replace(arithmetic="tflm"), x, "xla")}
        check_equal(name, contenders["native"](), reference())
        seconds = in_turns({**contenders, "reference": reference}, 3)
        for contender, values in ratios.items():
            values.append(seconds["reference"] / seconds[contender])
        row(name, milliseconds(seconds["reference"]), *(spread(values[-1]) for values in ratios.values()))
    row("Geometric mean", "", *(spread(geometric_mean(values)) for values in ratios.values()))


def multiply_adds(node: Node) -> int:
    return node.output.size * math.prod(node.inputs[1].shape[1:])


def share_of_peak(zoo: Path) -> None:
    """The peak is the kernels' innermost loop alone, in the first-level cache, on every core."""
    peak = library.load().functions.qjax_peak
    rounds, batch = 30_000, 64
    heading(
        "Largest convolutions at batch 64",
        "Model",
        "Input",
        "Weights",
        "GMAC/s",
        "Peak, GMAC/s",
        "Share of the peak",
    )
    with ThreadPoolExecutor(CORES) as pool:
        for name in ("ResNet-8", "MobileNetV2"):
            nodes = [node for node in export.load(path_of(zoo, name)).nodes if node.op == "CONV_2D"]
            largest = {node.inputs[1].shape: node for node in sorted(nodes, key=multiply_adds, reverse=True)}
            for node in list(largest.values())[:2]:
                graph = Graph(node.inputs[:1], node.outputs, (node,))
                contenders = {"peak": lambda: list(pool.map(peak, [rounds] * CORES))}
                seconds = in_turns(
                    {**contenders, "qjax": ours(graph, jax.device_put(random_batch(graph, batch)))}
                )
                reached, most = (
                    batch * multiply_adds(node) / seconds["qjax"],
                    CORES * peak(rounds) / seconds["peak"],
                )
                shapes = (
                    "x".join(map(str, shape)) for shape in (node.inputs[0].shape[1:], node.inputs[1].shape)
                )
                row(
                    name,
                    *shapes,
                    *(f"{np.median(rate) / 1e9:.0f}" for rate in (reached, most)),
                    spread(reached / most),
                )
