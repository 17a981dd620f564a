"""Preprocessor checks that stop a build whose kernels would compute the model wrongly."""

import warnings

from qjax.errors import QjaxWarning
from qjax.graph import Graph
from qjax.targets.rules.applying import breaches
from qjax.targets.runtimes import cmsis_nn

# Such a TFLM reads the first scale for every channel, and reports no error.
_PER_CHANNEL_DENSE = """
// A dense layer on the CPU has a scale for each channel, which TFLM has had since 27 September 2024.
#if defined(__cplusplus) && defined(__has_include)
#if __has_include("tensorflow/lite/micro/kernels/fully_connected.h")
#include "tensorflow/lite/micro/kernels/fully_connected.h"
namespace qjax_{name} {{
template <typename T> constexpr bool HasScales(decltype(&T::is_per_channel)) {{ return true; }}
template <typename T> constexpr bool HasScales(...) {{ return false; }}
static_assert(HasScales<tflite::OpDataFullyConnected>(nullptr),
              "This TFLM is too old for per-channel dense layers. Update it, or put the layer on the NPU.");
}}
#endif
#endif
"""

_CMSIS_NN = """
#if defined(CMSIS_NN) && !defined({macro}_ALLOW_CMSIS_NN)
#error "CMSIS-NN does not compute this model's {ops} as TFLM's reference kernels do. See qjax check."
#endif
"""


def build_guards(name: str, written: Graph) -> str:
    """Lines for the header of `written`, the graph in the file. What CMSIS-NN gets wrong is also a warning."""
    nodes = [node for graph in (written, *written.subgraphs) for node in graph.nodes]
    per_channel = any(node.op == "FULLY_CONNECTED" and cmsis_nn.is_per_channel(node) for node in nodes)
    text = _PER_CHANNEL_DENSE.format(name=name) if per_channel else ""
    # The reference kernels share the limit on a softmax, so a build without CMSIS-NN is no way out of it.
    for node in nodes:
        for fault in breaches([cmsis_nn.softmax_classes], node)[0]:
            warnings.warn(f"{node.place}: {fault.message}; {fault.fix}", QjaxWarning, stacklevel=4)
    rules = [rule for rule in cmsis_nn.RULES if rule is not cmsis_nn.softmax_classes]
    faults = [(node, fault) for node in nodes for fault in breaches(rules, node)[0]]
    if faults:
        node, first = faults[0]
        warnings.warn(
            f"{node.place}: {first.message}, so the header stops a build with CMSIS-NN. To use it, {first.fix} "
            "(for a board without an NPU, with target='tflm')",
            QjaxWarning,
            stacklevel=4,
        )
        text += _CMSIS_NN.format(macro=name.upper(), ops=", ".join(sorted({node.op for node, _ in faults})))
    return text
