"""One-shot pruning, layer by layer."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from tqdm.auto import tqdm

from qjax.core.promotion import standard_promotion
from qjax.errors import QjaxError
from qjax.graph import Node, Tensor
from qjax.net import forward
from qjax.net.formats import VERSION
from qjax.net.masks import masks_of
from qjax.net.net import Net
from qjax.net.plan.plan import made_from
from qjax.net.prepare.operands import real_constants
from qjax.net.zeros import Parameters, with_found_zeros
from qjax.typing import Array, Params, PyTree

from ..calibration.attempt import Chunks, Job, model_constants
from ..calibration.calibrate import calibrated_on
from ..calibration.layers import MOST_ROWS, Layer
from ..calibration.reconstruction import Stream, node_program
from ..samples import Reservoir, checked_batches, chunks, require_net
from . import solver
from .kernels import Kernel, kernels_of
from .sparsity import DENSE, Selection, Sparsity, parse


def prune(
    net: Net, params: Params, batches: Iterable[PyTree], sparsity: Sparsity | Mapping[str, Sparsity]
) -> Params:
    """Set weights to zero for good, adjust the others to make up for them, and calibrate the result.

    ```python
    params = training.prune(net, net.params, (x for x, _ in data), {"*": "2:4", "head": 0})
    ```

    The zeros stay zero through `calibrate(..., params=params)`, any optimizer, `save`, `to_model` and `freeze`.

    Args:
        net: What `qjax.trace` returned.
        params: `net.params`, or calibrated, trained or pruned ones. Earlier zeros stay, and count towards
            `sparsity`. The ranges are replaced by those of `calibrate` with its defaults.
        batches: Inputs, as for `calibrate`. An even sample of up to 1,024 is used.
        sparsity: "2:4" leaves two of each four input channels, which the Ethos-U85 runs faster; depthwise layers
            have no such form. A fraction removes that share of each layer's weights. A mapping gives those by
            patterns on the layers' names, and leaves other layers as they are. "dense" lets zeros train again.
    """
    require_net(net, "prune")
    patterns = parse(sparsity)
    # Version 1 has no recipe to hold masks.
    net = net.in_formats(dataclasses.replace(net.plan.formats, version=VERSION))
    model = net.model_params(params)
    with standard_promotion():
        constants = model_constants(net, model)
        masks = with_found_zeros(net.source, net.plan, model, masks_of(params), constants)
        parameters = Parameters(net.source, model, masks)
        kernels = kernels_of(net.plan, constants, parameters, patterns)
        sample = Reservoir(net, for_corrections=True)
        for _ in sample.watching(chunks(net, checked_batches(net, batches, model))):
            pass
        for kernel in kernels:
            if kernel.sparsity == DENSE:
                parameters.release(kernel.numbers[kernel.numbers > 0])
        _prune_in_turn(net, constants, parameters, [k for k in kernels if k.sparsity != DENSE], sample.chunks)
    job = Job(parameters.model, parameters.masks, False, "mse", None, None, None)
    return calibrated_on(net, job, sample.chunks, repair=True)


def _prune_in_turn(
    net: Net,
    constants: Mapping[Tensor, np.ndarray],
    parameters: Parameters,
    kernels: Sequence[Kernel],
    sample: Chunks,
) -> None:
    """Each layer sees the inputs that the pruned layers before it give, and makes up for their errors too."""
    originals = forward.float_constants(net.plan, constants)
    shared = _shared_patches(net, originals, kernels, sample)
    dense, sparse = (Stream(net, originals, sample, None) for _ in range(2))
    starting = {kernel.layers[0].node: kernel for kernel in kernels}
    with tqdm(desc="prune", total=len(kernels), unit=" layers", delay=5, disable=None, leave=False) as bar:
        for node in _walk(net, originals, [dense, sparse], list(starting)):
            kernel = starting[node]
            layer = kernel.layers[0]
            if kernel in shared:
                inputs = [shared.pop(kernel)] * 2
            else:
                inputs = [layer.patches(stream.chunks(layer.input)) for stream in (dense, sparse)]
            if not all(np.isfinite(patches).all() for patches in inputs):
                raise QjaxError(
                    f"{node.place}: its input is not finite on this data, so nothing shows which weights matter; "
                    f"repair the data, or leave the layer out with `{{{node.name!r}: 0}}`"
                )
            # Tied weights may have lost some of their elements to an earlier layer.
            now = _constants_of(net, parameters, [layer])[layer.weights]
            _prune_kernel(kernel, np.asarray(now), parameters, *inputs)
            sparse.constants |= _constants_of(net, parameters, kernel.layers)
            bar.update()


def _walk(
    net: Net, constants: Mapping[Tensor, Array], streams: Sequence[Stream], stops: Iterable[Node]
) -> Iterator[Node]:
    """Takes the streams through the graph, and yields each of `stops` before it runs."""
    waiting = set(stops)
    for node in net.plan.graph.nodes:
        if node in waiting:
            waiting.remove(node)
            yield node
        if not waiting:
            return
        program = node_program(net.plan, node, constants, streams[0].size)
        for stream in streams:
            stream.advance(node, program)


def _shared_patches(
    net: Net, constants: Mapping[Tensor, Array], kernels: Sequence[Kernel], sample: Chunks
) -> dict[Kernel, np.ndarray]:
    """For weights that several layers read: what they multiply in all of those, in the dense model."""
    uses = {layer.node: (k, layer) for k in kernels if len(k.layers) > 1 for layer in k.layers}
    found: dict[Kernel, list[np.ndarray]] = {kernel: [] for kernel, _ in uses.values()}
    if not uses:
        return {}
    stream = Stream(net, constants, sample, None)
    for node in _walk(net, constants, [stream], uses):
        kernel, layer = uses[node]
        patches = layer.patches(stream.chunks(layer.input))
        found[kernel].append(
            patches[:, :: math.ceil(patches.shape[1] * len(kernel.layers) / MOST_ROWS)].copy()
        )
    return {kernel: _sample_after_sample(parts) for kernel, parts in found.items()}


def _sample_after_sample(parts: Sequence[np.ndarray]) -> np.ndarray:
    """The rows of all parts, in the order that lets the objective hold out whole samples."""
    places = np.concatenate([np.arange(part.shape[1]) / part.shape[1] for part in parts])
    return np.concatenate(parts, axis=1)[:, np.argsort(places, kind="stable")]


def _constants_of(net: Net, parameters: Parameters, layers: Sequence[Layer]) -> dict[Tensor, Array]:
    """The weights and biases that the parameters now give to these layers."""
    tensors = [tensor for layer in layers for tensor in (layer.weights, layer.bias) if tensor is not None]
    sources = {tensor: net.plan.sources[tensor] for tensor in tensors}
    names = {name for source in sources.values() for name in made_from(source)}
    from_model = net.source.some_constants(names, parameters.model)
    return real_constants(dataclasses.replace(net.plan, sources=sources), from_model)


def _prune_kernel(
    kernel: Kernel, weights: np.ndarray, parameters: Parameters, float_inputs: np.ndarray, inputs: np.ndarray
) -> None:
    layer, numbers = kernel.layers[0], kernel.numbers
    values = parameters.values[numbers]
    # Training may yet wake a channel that is all zeros, so it needs its pattern too. Where a gain of zero silences
    # it, its parameters say which weights are large; where those are zero too, chance does.
    others = tuple(axis for axis in range(weights.ndim) if axis != layer.axis)
    weights = np.where(weights.any(axis=others, keepdims=True), weights, values)
    if (silent := ~weights.any(axis=others, keepdims=True)).any():
        weights = np.where(
            silent, np.random.default_rng(0).uniform(1, 2, weights.shape).astype(np.float32), weights
        )
    own = (numbers > 0) & ((weights != 0) | (values == 0))
    selection = Selection(kernel.sparsity, own, own & (weights != 0) & ~parameters.removed[numbers])
    kept, weights = selection.free, weights * selection.free

    def select(scores: np.ndarray, count: int) -> np.ndarray:
        return layer.matrices(selection.kept(layer.from_matrices(scores), count))

    if selection.count and kernel.is_tied:
        kept = layer.from_matrices(solver.thinned(layer.matrices(weights), inputs, select, selection.count))
    elif selection.count:
        found = solver.pruned(layer.matrices(weights), float_inputs, inputs, select, selection.count)
        adjusted, kept = map(layer.from_matrices, found)
        parameters.values[numbers[kept]] = adjusted[kept] * (values[kept] / weights[kept])
    parameters.remove(numbers[own & ~kept])
