"""A file may hold several models, each under the key of a signature. These part and join them."""

from collections.abc import Sequence

from ..errors import QjaxError
from .control import renumbered, without_uncalled
from .graph import Graph


def keys(model: Graph) -> list[str]:
    """The keys of all its signatures, those of the main graph first."""
    return [signature.key for graph in (model, *model.subgraphs) for signature in graph.signatures]


def others(model: Graph) -> list[Graph]:
    """The subgraphs that are models of their own."""
    return [graph for graph in model.subgraphs if graph.signatures]


def alone(model: Graph, key: str) -> Graph:
    """The model of one signature, with the file's metadata and the subgraphs that it calls."""
    for graph in (model, *model.subgraphs):
        if any(signature.key == key for signature in graph.signatures):
            fields = ("inputs", "outputs", "nodes", "name", "signatures")
            return without_uncalled(model.replace(**{field: getattr(graph, field) for field in fields}))
    known = ", ".join(map(repr, keys(model))) or "none"
    raise QjaxError(f"it has no signature {key!r}; it has {known}")


def parted(model: Graph) -> list[Graph]:
    """Each model in a file, the main one first."""
    if not others(model):
        return [model]
    return [without_uncalled(model), *(alone(model, graph.signatures[0].key) for graph in others(model))]


def joined(models: Sequence[Graph]) -> Graph:
    """One graph to save, in which each model keeps its signature. The first is the main one.

    ```python
    export.save(joined([encoder, decoder]), "both.tflite")
    ```

    Args:
        models: Graphs with different signature keys. One of them at most may have a state.
    """
    named = [key for model in models for key in keys(model)]
    if len(set(named)) < len(named) or not all(model.signatures for model in models[1:]):
        raise QjaxError(f"each model needs a signature with a key of its own, and the keys are {named}")
    if len(streaming := [keys(model) for model in models if model.memory.tensors]) > 1:
        raise QjaxError(
            f"the signatures {streaming} all keep a state, whose formats would have to agree: "
            "save each in a file of its own"
        )
    graphs: list[Graph] = []
    for model in models:
        numbers = {old: len(graphs) + old for old in range(1, len(model.subgraphs) + 1)}
        graphs += [renumbered(graph, numbers).replace(subgraphs=()) for graph in (model, *model.subgraphs)]
    return graphs[0].replace(subgraphs=graphs[1:])


def require_one(model: Graph, holder: str = "a net") -> None:
    """Refuse to put only the main graph of a file with further models into something that holds one."""
    if others(model):
        raise QjaxError(
            f"the file has the signatures {', '.join(map(repr, keys(model)))}, and {holder} holds one\n"
            f"  fix: choose one, as in `export.load(path, signature={keys(model)[0]!r})` or with "
            "--signature; `qjax convert --calibrate` quantizes them all into one .tflite file"
        )
