"""Running a model over a data set, and storing or showing what it gives."""

import io
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from qjax.core.operator import as_tuple
from qjax.errors import QjaxError
from qjax.export import Emulator
from qjax.export.atomic import write_atomically
from qjax.export.ethos_u import probes
from qjax.graph import Graph
from qjax.graph.batches import accept_inputs, batch_size, is_batched
from qjax.graph.names import unique_names
from qjax.text import printable
from qjax.typing import Array

LARGEST_BATCH, ELEMENTS_PER_BATCH = 256, 1 << 25


def tell(message: object) -> None:
    print(printable(message), file=sys.stderr)


def batches(
    graph: Graph, inputs: Sequence[np.ndarray], size: int | None = None
) -> Iterator[tuple[np.ndarray, ...]]:
    """`inputs` in pieces small enough for the graph's largest activation."""
    arrays = [np.asarray(x) for x in accept_inputs(graph.inputs, inputs)]
    largest = max((tensor.size for tensor in graph.tensors if tensor.data is None), default=1)
    size = size or min(LARGEST_BATCH, max(1, ELEMENTS_PER_BATCH // max(largest, 1)))
    for start in range(0, batch_size(graph.inputs, arrays), size):
        pairs = zip(graph.inputs, arrays, strict=True)
        yield tuple(x[start : start + size] if is_batched(tensor) else x for tensor, x in pairs)


def run_all(
    model: Graph | Emulator, graph: Graph, inputs: Sequence[np.ndarray], stream: bool
) -> list[np.ndarray]:
    """The outputs of a graph or an emulator. With `stream`, samples are consecutive frames."""
    results = []
    state: Mapping[str, Array] = model.init_state() if stream else {}
    for batch in batches(graph, inputs, 1 if stream else None):
        if stream:
            state, outputs = model.step(state, *batch)
        else:
            outputs = model(*batch)
        results.append([np.asarray(y) for y in as_tuple(outputs)])
    joined = [np.concatenate(parts) if len(parts) > 1 else parts[0] for parts in zip(*results, strict=True)]
    # JAX gives int32 for a file's int64.
    return [y.astype(tensor.dtype) for y, tensor in zip(joined, graph.outputs, strict=True)]


def random_inputs(graph: Graph, count: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    return [
        probes.draw(rng, graph, tensor, count)[:, 0]
        if is_batched(tensor)
        else probes.draw(rng, graph, tensor, 1)[0]
        for tensor in graph.inputs
    ]


def named(graph: Graph, outputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    names = unique_names(dict.fromkeys(graph.outputs))
    return {names[tensor]: y for tensor, y in zip(graph.outputs, outputs, strict=True)}


def require_array_suffix(path: Path, graph: Graph) -> None:
    allowed = (".npz", ".npy") if len(graph.outputs) == 1 else (".npz",)
    if path.suffix.lower() not in allowed:
        raise QjaxError(
            f"cannot write {path}: for {len(graph.outputs)} output(s) the suffix must be {' or '.join(allowed)}"
        )


def save_outputs(path: Path, outputs: dict[str, np.ndarray]) -> None:
    buffer = io.BytesIO()
    if path.suffix.lower() == ".npy":
        np.save(buffer, next(iter(outputs.values())))
    else:
        # numpy.savez takes names as keywords, and a tensor may be called "file".
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, values in outputs.items():
                # The name must stay inside the folder if someone unzips the archive.
                safe_name = printable(name).replace("..", "__").lstrip("/")
                with archive.open(f"{safe_name}.npy", "w", force_zip64=True) as member:
                    np.save(member, values)
    write_atomically(path, buffer.getvalue())


def preview(outputs: dict[str, np.ndarray]) -> str:
    return "\n".join(
        f"{printable(name)}: {y.dtype}{list(y.shape)}\n{np.array2string(y, threshold=200, max_line_width=110)}"
        for name, y in outputs.items()
    )
