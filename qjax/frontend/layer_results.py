"""Finds the tensors that hold the results of layers, in a library that opens a JAX scope for each layer."""

from .jaxpr.reading import Reader
from .lower.building import Built
from .lower.views import View


def layer_results(reader: Reader, built: Built) -> dict[str, str]:
    """From the name of a tensor to the scopes round the layer whose last equation it holds, just as it is."""
    last = {
        str(visit.equation.source_info.name_stack): reader.results[visit.position][-1]
        for visit in reader.visits
        if visit.live and not visit.callers and reader.results[visit.position]
    }
    found = {}
    for scopes, term in last.items():
        image = built.program.image(term)
        view = None if image is None else built.drafts.holding(image)
        if view is not None and view.tensor.shape == term.shape and view == View.of(view.tensor, term.shape):
            found[view.tensor.name] = scopes
    return found
