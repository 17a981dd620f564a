"""Turns simplified terms into nodes, and reports all that cannot be turned at once."""

from collections.abc import Callable, Sequence

from ...errors import QjaxError
from ...graph import Tensor
from ..jaxpr.complex_numbers import LONGEST_TRANSFORM
from ..jaxpr.evaluation import ELEMENTWISE
from ..jaxpr.graph_calls import Operation
from ..jaxpr.terms import BOOL, INDEX, LAYOUTS, Term, live_terms
from ..models.tracing import OWN_NOISE
from ..patterns.simplify import Program
from . import elementwise, linear, operations, shapes
from .drafts import Drafts, Refusal, indices
from .views import View

_LOWERINGS: dict[str, Callable[[Drafts, Term], View]] = {
    **dict.fromkeys(elementwise.UNARY, elementwise.function),
    **dict.fromkeys(elementwise.ARITHMETIC, elementwise.arithmetic),
    **dict.fromkeys(elementwise.COMPARISONS, elementwise.comparison),
    **dict.fromkeys(elementwise.LOGIC, elementwise.logic),
    **dict.fromkeys(shapes.REDUCTIONS, shapes.reduced),
    "affine": linear.affine,
    "argmax": shapes.position_of_extreme,
    "argmin": shapes.position_of_extreme,
    "clamp": linear.clamp,
    "concat": shapes.concatenated,
    "conv": linear.conv,
    "convert": elementwise.convert,
    "expand": lambda d, term: d.views[term.args[0]].expanded(term.shape),
    "log_softmax": shapes.softmax,
    "matmul": linear.matmul,
    "neg": elementwise.negative,
    "pad": shapes.padded,
    "prelu": elementwise.prelu,
    "reshape": shapes.reshaped,
    "resize": shapes.resized,
    "rev": shapes.reversed_axes,
    "select": elementwise.select,
    "slice": shapes.sliced,
    "softmax": shapes.softmax,
    "take": shapes.taken,
    "transpose": lambda d, term: d.views[term.args[0]].transposed(term["order"]),
    "transpose_conv": linear.transpose_conv,
    "window_max": shapes.pooled,
    "window_mean": shapes.pooled,
}

_OUTSIDE = "do it before or after the traced model"
_INDEXING = (
    "indexing with computed indices has an operator only for single elements of one axis, or one window",
    "index one axis at a time, or multiply by a one-hot mask",
)
_REFUSALS = {
    "cond": ("control flow depends on the data", "compute both branches and choose with `jnp.where`"),
    "while": (
        "the length of a loop depends on the data",
        "use `lax.scan` or `lax.fori_loop` with a fixed number of steps",
    ),
    "sort": ("sorting has no integer operator", "sort the model's outputs afterwards, or use max or argmax"),
    "top_k": ("sorting has no integer operator", "rank the model's outputs afterwards, or use max or argmax"),
    "fft": (
        f"an FFT becomes a dense layer only up to a length of {LONGEST_TRANSFORM}",
        "use shorter frames, or compute the spectrum before the model",
    ),
    "complex": (
        "no operator takes or gives these complex numbers",
        "work on the real and imaginary parts, or on the magnitude",
    ),
    "conv_general_dilated": (
        "a convolution needs real data, weights that do not depend on the input, and no batch groups",
        "write it as `jnp.einsum` over patches",
    ),
    **dict.fromkeys(("gather", "dynamic_slice"), _INDEXING),
    **dict.fromkeys(
        ("scatter", "scatter-add", "dynamic_update_slice"),
        ("writing at computed or repeated indices has no operator", "use `jnp.where` with a one-hot mask"),
    ),
}
RANDOM = (
    "the model draws random numbers, as dropout does in training mode",
    "call `model.eval()`, or pass `deterministic=True`, `train=False` or `inference=True`",
)


def _is_mask(term: Term) -> bool:
    """It holds booleans, or those as numbers, which a constant may scale."""
    if term.dtype != BOOL and term.op in (*LAYOUTS, "convert", "mul", "div", "neg", "select"):
        return all(_is_mask(arg) for arg in term.args if arg.random)
    return term.dtype == BOOL


def _lowered(d: Drafts, term: Term) -> View:
    if term.op in ELEMENTWISE and any(arg.random for arg in term.args):
        is_dropout = all(_is_mask(arg) for arg in term.args if arg.random)
        raise Refusal(*(RANDOM if is_dropout else ("the model draws random numbers", OWN_NOISE)))
    if isinstance(term.params.get("run"), Operation):
        return operations.operation(d, term)
    if term.op not in _LOWERINGS:
        name = term.params.get("name", term.op)
        raise Refusal(*_REFUSALS.get(name, ("it has no integer operator", _OUTSIDE)))
    return _LOWERINGS[term.op](d, term)


def lower(d: Drafts, program: Program, sizes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """The output tensors, of the given `sizes`. `d` already has a view of each input."""
    uses = program.uses()
    refusals: dict[tuple[str | None, str], str] = {}
    around_fft: dict[tuple[str | None, str], str] = {}
    for term in live_terms(program.outputs):
        d.source = term.source
        if term.op != "input":
            try:
                d.place(term, _lowered(d, term))
            except Refusal as refusal:
                name, (cause, fix) = term.params.get("name", term.op), refusal.args
                is_complex = any(getattr(x.dtype, "kind", None) == "c" for x in (term, *term.args))
                found = around_fft if is_complex and name != "fft" else refusals
                found[term.source, name] = f"{term.source}  {name}: {cause}\n  fix: {fix}"
                d.views[term] = View.of(d.input("refused", term.shape, INDEX), term.shape)
        tensor = d.views[term].tensor
        d.readers[tensor] += uses[term] - any(arg.live and d.views[arg].tensor is tensor for arg in term.args)
    # The complex numbers that go into an FFT and come out of it are not faults of their own.
    if all(name != "fft" for _, name in refusals):
        refusals |= around_fft
    if refusals:
        count = f"{len(refusals)} operations" if len(refusals) > 1 else "an operation"
        raise QjaxError("\n".join([f"the model has {count} that qjax cannot trace:", *refusals.values()]))
    outputs: list[Tensor] = []
    for term, shape in zip(program.outputs, sizes, strict=True):
        d.source = term.source
        tensor = d.arranged(d.views[term], None, shape)
        if tensor in outputs or tensor not in d.by_output:
            tensor = d.emit("RESHAPE", [tensor, indices(*shape)], shape)
        outputs.append(tensor)
    return outputs
