"""Seeded float models of three to twelve layers, with branches and several outputs, and their way to a board."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import qjax
from qjax import export, training
from qjax.export.ethos_u.vela import ACCELERATORS
from qjax.graph import Graph
from qjax.graph.builder import Builder, swapped
from qjax.net.plan.plan import Range
from qjax.net.prepare.skeleton import skeleton
from qjax.targets.ethos_u.matching_scales import agreeing_output_scale

from . import oracles
from .graphs import random_values

NHWC = ("NHWC", "HWIO", "NHWC")
LARGEST = 6000
"""Elements of one tensor."""
SYSTEMS = {
    "u55": [{}, {"memory_mode": "Sram_Only"}, {"memory_mode": "Shared_Sram"}],
    "u65": [
        {},
        {"memory_mode": "Sram_Only"},
        {"memory_mode": "Shared_Sram"},
        {"memory_mode": "Dedicated_Sram"},
    ],
    "u85": [
        {},
        {"memory_mode": "Sram_Only"},
        {"memory_mode": "Shared_Sram"},
        {"memory_mode": "Dedicated_Sram"},
    ],
}
FAMILIES = {"u55": ACCELERATORS[:6], "u85": ACCELERATORS[6:]}
"""The U65 goes with the U55, whose registers it has."""
ACTIVATIONS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.sigmoid, jnp.tanh, jax.nn.silu, jax.nn.elu, jax.nn.gelu),
    *(jax.nn.hard_swish, jax.nn.leaky_relu, jnp.abs, jax.nn.softmax, lambda x: 0.7 * x + 0.3),
]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def weights(rng, *shape):
    """They keep values near a size of 1."""
    return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)


# Each layer takes the generator and the shape of an image, and gives a function of such an image.


def convolution(rng, shape):
    groups, depth = pick(rng, (1, int(rng.integers(1, 20))), (shape[3], shape[3] * pick(rng, 1, 1, 2)))
    kernel = weights(
        rng, *pick(rng, (1, 1), (3, 3), (3, 3), (2, 2), (1, 3), (5, 3)), shape[3] // groups, depth
    )
    stride, dilation = pick(rng, (1, 1), (1, 1), (2, 1), (2, 1), (3, 1), (1, 2))
    options = (stride, stride), pick(rng, "SAME", "SAME", "VALID"), None, (dilation, dilation), NHWC, groups
    bias = rng.normal(0, 0.3, (1, 1, 1, depth)).astype(np.float32)
    return lambda x: lax.conv_general_dilated(x, kernel, *options) + bias


def transposed_convolution(rng, shape):
    side, padding = pick(rng, 2, 3, 4), pick(rng, "SAME", "VALID")
    kernel = 2 * weights(rng, side, side, shape[3], int(rng.integers(1, 9)))
    return lambda x: lax.conv_transpose(x, kernel, (2, 2), padding, dimension_numbers=NHWC)


def dense(rng, shape):
    matrix = weights(rng, shape[3], int(rng.integers(1, 20)))
    return lambda x: x @ matrix


def pool(rng, shape):
    side, stride = pick(rng, 2, 3), pick(rng, 1, 2)
    window = (1, side, side, 1), (1, stride, stride, 1), pick(rng, "SAME", "VALID")
    return pick(
        rng,
        lambda x: lax.reduce_window(x, -np.inf, lax.max, *window),
        lambda x: lax.reduce_window(x, 0.0, lax.add, *window) / side**2,
    )


def sliced(rng, shape):
    def bounds(size):
        start = int(rng.integers(size // 2 + 1))
        stop = int(rng.integers(start + 1, size + 1))
        return pick(rng, (0, size, 1), (0, size, 2), (start, stop, 1), (start, size, pick(rng, 2, 3)))

    depth = pick(rng, (0, shape[3], 1), (0, shape[3], 1), (shape[3] // 2, shape[3], 1))
    index = (slice(None), slice(*bounds(shape[1])), slice(*bounds(shape[2])), slice(*depth))
    return lambda x: lax.slice(
        x, *zip(*(s.indices(n) for s, n in zip(index, x.shape, strict=True)), strict=True)
    )


def padded(rng, shape):
    mode = pick(rng, "constant", "constant", "reflect")
    amounts = [(0, 0), *(rng.integers(0, min(size, 3), 2).tolist() for size in shape[1:])]
    amounts[3] = pick(rng, (0, 0), (0, 0), amounts[3])
    return lambda x: jnp.pad(x, amounts, mode)


def reduction(rng, shape):
    function, axes = pick(rng, jnp.max, jnp.max, jnp.min, jnp.mean, jnp.sum), pick(rng, 1, 2, 3, (1, 2))
    return functools.partial(function, axis=axes, keepdims=pick(rng, True, False))


def rearranged(rng, shape):
    order = (0, *(1 + rng.permutation(3)).tolist())
    sides = pick(rng, (shape[2], shape[1], shape[3]), (shape[1] * shape[2], shape[3]), (shape[1], 1, -1))
    return pick(rng, lambda x: x.transpose(order), lambda x: x.reshape(len(x), *sides))


def resized(rng, shape):
    method, factor = pick(rng, ("nearest", 2), ("nearest", 0.5), ("nearest", 3), ("linear", 2), ("linear", 3))
    sides = [max(int(side * factor), 1) for side in shape[1:3]]
    return lambda x: jax.image.resize(x, (len(x), *sides, shape[3]), method)


def activation(rng, shape):
    slopes = rng.uniform(0, 0.5, (1, 1, 1, shape[3])).astype(np.float32)
    return pick(rng, *ACTIVATIONS, lambda x: jnp.where(x >= 0, x, slopes * x))


def gram_matrix(rng, shape):
    return lambda x: jnp.einsum("nhwc,nhvc->nhwv", x, jnp.tanh(x)) * shape[3] ** -0.5


LAYERS = [
    *[convolution, sliced, activation] * 4,
    *[pool, padded, reduction] * 2,
    *(transposed_convolution, dense, rearranged, resized, gram_matrix),
]


def join(rng, shape, other):
    """A function of two images. The larger is subsampled or cropped to fit the smaller, as in a shortcut."""
    axis = pick(rng, None, None, None, 1, 2, 3, 3)
    combine = pick(rng, jnp.add, jnp.add, jnp.subtract, jnp.multiply, jnp.maximum)

    def fitted(x, partner):
        starts, stops, steps = [0] * 4, list(x.shape), [1] * 4
        for i in (1, 2, 3):
            if i != axis and x.shape[i] > partner[i] and (axis or partner[i] > 1):
                steps[i] = 2 if i < 3 and x.shape[i] >= 2 * partner[i] - 1 else 1
                stops[i] = (partner[i] - 1) * steps[i] + 1
        return lax.slice(x, starts, stops, steps)

    def layer(x, y):
        pair = fitted(x, other), fitted(y, shape)
        return jnp.concatenate(pair, axis) if axis else combine(*pair)

    return layer


def as_image(shape):
    return (*shape[:1], *[1] * (4 - len(shape)), *shape[1:])


def random_model(rng):
    """A function, and an example of its input."""
    shapes = [(1, *rng.integers(4, 17, 2).tolist(), pick(rng, 1, 3, 4, 4, 8, 16, 17))]
    steps, count = [], rng.integers(3, 13)
    while len(steps) < count:
        last = len(shapes) - 1
        sources = [pick(rng, last, last, int(rng.integers(len(shapes))))]
        if last and rng.random() < 0.2:
            sources = rng.permutation([last, rng.integers(last)]).tolist()
        images = [as_image(shapes[source]) for source in sources]
        layer = (join if len(sources) == 2 else pick(rng, *LAYERS))(rng, *images)
        shape = jax.eval_shape(layer, *(jax.ShapeDtypeStruct(image, np.float32) for image in images)).shape
        if 0 < np.prod(shape) <= LARGEST:
            steps.append((layer, sources))
            shapes.append(shape)
    read = {source for _, sources in steps for source in sources}
    outputs = [index for index in range(1, len(shapes)) if index not in read or rng.random() < 0.1]

    def model(x):
        values = [x]
        for layer, sources in steps:
            values.append(
                layer(*(values[source].reshape(as_image(values[source].shape)) for source in sources))
            )
        return [values[index] for index in outputs]

    return model, np.zeros(shapes[0], np.float32)


@dataclasses.dataclass
class Case:
    graph: Graph
    target: str
    options: dict
    inputs: np.ndarray


def with_random_scales(rng, plan):
    """A net's graph, with scales drawn to suit values near 1. Unlike calibrating, this compiles nothing."""

    @functools.cache
    def format_of(tensor):
        range_ = plan.ranges.get(tensor)
        if range_ and (range_.fixed or tensor is not range_.tensors[0]):
            return range_.fixed or format_of(range_.tensors[0])
        peak = rng.uniform(2, 8) if range_ else np.abs(plan.sources[tensor].data).max() + 0.01
        # As from calibration, a scale has twelve bits, and that of a product suits both Vela and TFLM.
        fraction, exponent = np.frexp(peak / np.iinfo(tensor.dtype).max)
        scale = np.float32(np.ldexp(np.ceil(fraction * 4096), exponent - 12))
        if range_ and range_.product_of:
            scale = agreeing_output_scale(*(format_of(factor)[0] for factor in range_.product_of), scale)
        return scale, int(rng.integers(-80, 40)) if range_ and tensor.dtype == np.int8 else 0

    scaled = [t for t in plan.graph.tensors if t.scale is not None and t not in {*plan.weights, *plan.biases}]
    ranges = {t: Range(t.name, t.dtype, (t,), fixed=format_of(t)) for t in scaled}
    graph = skeleton(dataclasses.replace(plan, ranges=ranges))
    biases = {
        bias: dataclasses.replace(
            bias, data=np.rint(plan.sources[planned].data / bias.scale).astype(bias.dtype)
        )
        for planned, bias in zip(plan.graph.tensors, graph.tensors, strict=True)
        if planned in plan.biases
    }
    return graph.with_tensors(biases)


def random_case(seed, calibrate, family="u55"):
    """The model of a seed, traced and frozen, with a target and Vela's options."""
    rng = np.random.default_rng(seed)
    model, x = random_model(rng)
    target = pick(rng, *FAMILIES[family])
    options = {**pick(rng, *SYSTEMS[target.split("-")[1]]), "optimise": pick(rng, None, None, "Size")}
    net = qjax.trace(model, x, target=target, activations=pick(rng, "int8", "int8", "int16"))
    data = rng.normal(size=(8, *x.shape[1:])).astype(np.float32)
    params = training.calibrate(net, [data], "minmax") if calibrate else None
    graph = net.freeze(params) if calibrate else with_random_scales(rng, net.plan)
    (port,) = graph.inputs
    inputs = np.concatenate([port.quantize(data), random_values(rng, data.shape, port.dtype)])
    return Case(graph, target, options, inputs)


def reference_outputs(case):
    """TFLM's outputs. Where it lacks a kernel, as for int8 GELU, LiteRT's reference kernel runs that operator."""
    graph = case.graph
    with contextlib.suppress(oracles.RuntimeRefused):
        return "TFLM", oracles.tflm(graph, case.inputs)
    values = {graph.inputs[0]: case.inputs}
    for node in graph.nodes:
        operands = [tensor for tensor in dict.fromkeys(node.inputs) if tensor and tensor.data is None]
        # The runtimes take a batch only along an axis of size 1, which an inner tensor may lack.
        b = Builder()
        flat = [dataclasses.replace(tensor, shape=(1, tensor.size)) for tensor in operands]
        shaped = {tensor: b.reshape(row, tensor.shape) for tensor, row in zip(operands, flat, strict=True)}
        b.nodes.append(swapped(node, shaped))
        alone = Graph(flat, [b.reshape(tensor, (1, tensor.size)) for tensor in node.outputs], b.nodes)
        rows = [values[tensor].reshape(len(case.inputs), -1) for tensor in operands]
        try:
            results = oracles.tflm(alone, *rows)
        except oracles.RuntimeRefused:
            results = oracles.litert(alone, *rows)
        values.update(zip(node.outputs, jax.tree.leaves(results), strict=True))
    return "TFLM and LiteRT", [values[tensor].reshape(-1, *tensor.shape[1:]) for tensor in graph.outputs]


def trial(seed, path, calibrate=True, family="u55"):
    """Compile a seed's model to `path`, and run that file. The outcome is "exact", "wrong" or "refused"."""
    case = random_case(seed, calibrate, family)
    record = {"seed": seed, "target": case.target, "type": case.graph.inputs[0].dtype.name, **case.options}
    try:
        compiled = export.compile(case.graph, path, **case.options)
    except qjax.QjaxError as error:
        return {**record, "outcome": "refused", "message": str(error)}
    npu = export.emulate(path)
    runtime, expected = reference_outputs(case)
    pairs = zip(jax.tree.leaves(npu(case.inputs)), jax.tree.leaves(expected), strict=True)
    return {
        **record,
        "outcome": "exact" if all(np.array_equal(*pair) for pair in pairs) else "wrong",
        "runtime": runtime,
        "verdict": compiled.verdict.status,
        "operators": len(case.graph.nodes),
        "on_cpu": npu.cpu_operators,
        "repairs": [f"{repair.op}: {repair.fix}" for repair in compiled.repairs],
        "cycles": compiled.cycles,
        "extra_cycles": compiled.extra_cycles,
    }
