"""Names that tell tensors apart."""

from collections.abc import Iterable

from .ir import Tensor


def unique_names(tensors: Iterable[Tensor]) -> dict[Tensor, str]:
    """Each tensor's name, with a suffix where it is taken. Vela reports by name."""
    names: dict[Tensor, str] = {}
    tensors = list(tensors)
    wanted, taken = {tensor.name for tensor in tensors}, set()
    counts: dict[str, int] = {}
    for tensor in tensors:
        name = tensor.name
        while not name or name in taken or (name != tensor.name and name in wanted):
            counts[tensor.name] = counts.get(tensor.name, 0) + 1
            name = f"{tensor.name or 'tensor'}_{counts[tensor.name]}"
        taken.add(name)
        names[tensor] = name
    return names
