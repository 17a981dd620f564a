"""What a user waits for once, beside the float model's first gradient, and what memory stays behind."""

from speed_fresh import GRAPHS, float_calls, in_new_process, memory_kept, quantized_calls
from speed_timing import heading, row

MODELS = ("ResNet-8", "Squeeze-and-excite blocks", "Small transformer", "GRU, 12 steps", "GRU, 120 steps")


def first_calls() -> None:
    title = "First calls, in CPU time over the float model's first gradient"
    columns = ("Float, s", "Lowering", "Gradient", "From `trace` to the gradient", "`freeze`")
    heading(title, "Model", *columns)
    for name in MODELS:
        peer = in_new_process(float_calls, name)["gradient"]
        for lowering, backend in (("Native", ""), ("XLA alone", "xla")):
            seconds = in_new_process(quantized_calls, name, backend)
            from_trace = seconds["trace"] + seconds["calibrate"] + seconds["gradient"]
            ratios = (f"{ours / peer:.2f}" for ours in (seconds["gradient"], from_trace, seconds["freeze"]))
            row(name, f"{peer:.2f}", lowering, *ratios)


def memory() -> None:
    heading(f"Memory after {GRAPHS} graphs are frozen, run and dropped", "One graph, MB", "Kept, MB")
    sizes = in_new_process(memory_kept, "One wide layer")
    row(f"{sizes['graph'] / 1e6:.1f}", f"{sizes['kept'] / 1e6:.0f}")
