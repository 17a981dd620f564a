"""From a model of clips to one that takes only the new frames.

A row is one position along a tensor's axis of time. `timelines` follows that axis through the graph, and gives each
layer a `Stage`. `steps` works back from the outputs to the rows that they need, and emits a graph that keeps those
which an earlier call has computed.
"""

from .converting import stream

__all__ = ["stream"]
