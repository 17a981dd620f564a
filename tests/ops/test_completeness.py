"""What a new operator needs beside its definition, and that its stated traits are true."""

import runpy
from pathlib import Path

import jax
import movement_cases
import numpy as np

from export.c_source.operators import REGISTRATIONS
from export.tflite.options import OPERATOR_NAMES
from export.tflite.versions import VERSIONS
from qjax.core.operator import Call, Family, Spec
from qjax.frontend.jaxpr.evaluation import ELEMENTWISE
from qjax.ops.registry import OPERATORS, names_in, names_where
from qjax.targets.runtimes.tflite import LITERT, TFLM
from support.arithmetic import ESTIMATES, GENERATORS

DOCS = Path(__file__).parents[2] / "docs"
NOT_IN_TFLM = {
    *("GELU", "ONE_HOT", "POW", "RANGE", "RANK", "REDUCE_ANY", "REDUCE_PROD", "RELU_0_TO_1", "RELU_N1_TO_1"),
    *("SCATTER_ND", "SELECT", "SIGN", "TILE", "TOPK_V2"),
}
WITH_TESTS_OF_THEIR_OWN = names_in(Family.RECURRENT, Family.BUFFER) | {"TFLite_Detection_PostProcess"}


def test_every_table_has_a_row_for_every_operator():
    everything = set(OPERATORS)
    builtin = everything & set(OPERATOR_NAMES.values())
    in_tflm = everything - NOT_IN_TFLM
    functions = names_where(lambda operator: operator.is_lookup) - names_in(Family.CLAMP, Family.CONVERSION)
    custom = names_where(lambda operator: "custom_options" in operator.attrs)
    missing = {
        "the custom operators, by giving it the attribute custom_options": everything - builtin - custom,
        "VERSIONS in export/tflite/versions.py": builtin - set(VERSIONS),
        "_LITERT in qjax/targets/runtimes/tflite.py": builtin - LITERT.operators,
        "_TFLM in qjax/targets/runtimes/tflite.py, or NOT_IN_TFLM here": in_tflm - TFLM.operators,
        "REGISTRATIONS in export/c_source/operators.py, or NOT_IN_TFLM here": in_tflm - set(REGISTRATIONS),
        "ELEMENTWISE in qjax/frontend/jaxpr/evaluation.py, in lower case": {
            name for name in functions if name.lower() not in ELEMENTWISE
        },
        "GENERATORS in tests/support/arithmetic.py, or Cases in tests/movement/movement_cases.py": (
            everything - {*GENERATORS, *movement_cases.OPERATORS, *WITH_TESTS_OF_THEIR_OWN}
        ),
        "ESTIMATES in tests/support/arithmetic.py": set(GENERATORS) - set(ESTIMATES),
    }
    lines = [f"add {', '.join(sorted(names))} to {table}" for table, names in missing.items() if names]
    page = (DOCS / "operators.md").read_text()
    if page != runpy.run_path(str(DOCS / "generate_operators.py"))["with_table"](page):
        lines.append("run `python docs/generate_operators.py`")
    assert not lines, "\n".join(lines)
    assert NOT_IN_TFLM.isdisjoint({*REGISTRATIONS, *TFLM.operators})


def apply_to_first(count, operator):
    """The real meaning, on the first `count` of eight elements."""
    rng = np.random.default_rng(0)
    signatures = operator.signatures or ("float32",)
    signature = next((s for s in signatures if s.startswith("float32")), signatures[0])
    types = [signature.split(">")[0]] * operator.operand_counts[0]
    types[: operator.data] = ["bool"] * operator.data  # A condition.
    operands = [rng.uniform(0.5, 2, 8) if t == "float32" else rng.random(8) < 0.5 for t in types]
    operands = [x[:count].astype(dtype) for x, dtype in zip(operands, types, strict=True)]
    output = Spec(None, np.dtype(signature.split(">")[-1]))
    return operator.real(
        Call(operator.attrs, tuple(Spec(x.shape, x.dtype) for x in operands), (output,)), *operands
    )


def test_elementwise_operators_treat_each_element_alone():
    """It is the default family, so an operator that forgets to state its own ends up here."""
    names = names_where(lambda operator: operator.is_elementwise)
    results = jax.jit(
        lambda: {name: [apply_to_first(n, OPERATORS[name]) for n in (8, 3)] for name in names}
    )()
    for name, (whole, part) in results.items():
        np.testing.assert_allclose(np.float32(whole)[:3], np.float32(part), rtol=1e-6, err_msg=name)
