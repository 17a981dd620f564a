"""The report, the partition, the choice of a target, and a user's own."""

import dataclasses
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qjax
from qjax import QjaxError, export
from qjax.export import tflite
from qjax.export.tflite.options import OPERATOR_NAMES
from qjax.graph import Graph, Node, Tensor
from qjax.graph.passes.variables import with_variables
from qjax.targets import TARGETS, rule, tables
from qjax.targets.legalize.search import fit
from support.random_operators import random_operator

DOCS = Path(__file__).parents[2] / "docs"
U55 = "ethos-u55-128"


def int8(name, *shape, **fields):
    return Tensor(name, shape, np.int8, 0.1, **fields)


def convolution(stride=3, name="stem/conv", side=9, channels=4):
    x, y = int8("x", 1, side, side, 2), int8("y", 1, side // stride, side // stride, channels)
    data = np.random.default_rng(0).integers(-127, 128, (channels, 3, 3, 2), np.int8)
    bias = Tensor.constant("bias", np.zeros(channels, np.int32), scale=0.01)
    inputs = [x, int8("weights", *data.shape, data=data), bias]
    return Graph([x], [y], [Node("CONV_2D", inputs, [y], {"stride": (stride, stride)}, name, "model.py:41")])


def test_a_violation_says_where_what_and_how_to_mend_it():
    report = qjax.check(convolution(), "ethos-n78")
    assert not report.ok
    assert str(report) == (
        "ethos-n78: 0 of 1 operator on the NPU\n"
        "  emulation: by operator, over the target's partition\n"
        "\n"
        "model.py:41  stem/conv  CONV_2D would run on the CPU of ethos-n78\n"
        "  stride is 3x3, and must be 1x1 or 2x2\n"
        "  fix: use stride 2, or pool after a stride-1 convolution"
    )
    (entry,) = json.loads(json.dumps(report.to_dict()))["violations"]
    assert (entry["op"], entry["rule"], entry["source"]) == ("CONV_2D", "conv.stride", "model.py:41")


def test_each_target_says_how_it_is_emulated():
    kinds = {name: qjax.check(convolution(1), name).emulation for name in TARGETS}
    assert {name for name, kind in kinds.items() if kind is None} == {"tflm", "litert"}
    assert {name[:9] for name, kind in kinds.items() if kind == "command stream"} == {
        "ethos-u55",
        "ethos-u65",
        "ethos-u85",
    }
    assert "command stream is executed" in str(qjax.check(convolution(), U55))


def test_names_from_a_model_stay_text():
    report = qjax.check(convolution(name="<script>\x1b[2J\nok\u202e"), "ethos-n78")
    assert r"<script>\x1b[2J\nok\u202e" in str(report)
    assert "<script>" not in report._repr_html_() and "&lt;script&gt;" in report._repr_html_()


def test_the_partition_keeps_independent_branches_together():
    x, a, b, c, d, y = (int8(name, 1, 8) for name in "xabcdy")
    nodes = [
        Node("RELU", [x], [a]),
        Node("MYSTERY", [a], [b]),
        Node("TANH", [a], [c]),
        Node("SQRT", [c], [d]),
        Node("ADD", [b, d], [y]),
    ]
    report = qjax.check(Graph([x], [y], nodes), U55)
    assert [(part.device, part.indices) for part in report.partition] == [
        ("npu", (0, 2)),
        ("cpu", (1, 3)),
        ("npu", (4,)),
    ]
    assert [(v.op, v.rule) for v in report.violations] == [("MYSTERY", "operator"), ("SQRT", "operator")]
    assert "NPU (2) > CPU (2) > NPU (1)" in str(report)


def damaged(node, rng):
    """The node, with one thing wrong."""
    position = int(rng.integers(len(node.inputs)))
    before, tensor, after = node.inputs[:position], node.inputs[position], node.inputs[position + 1 :]
    changes = [
        {"inputs": before + after},
        {"inputs": (*before, None, *after)},
        {"inputs": ()},
        {"outputs": ()},
        {"attrs": dict.fromkeys(node.attrs, None)},
        {"attrs": dict.fromkeys(node.attrs, (0, 0))},
        {"attrs": dict.fromkeys(node.attrs, -7)},
    ]
    for field in ({"shape": ()}, {"shape": (0, -1)}, {"data": None}, {"scale": np.nan}, {"scale": 0.0}):
        changes += [{"inputs": (*before, dataclasses.replace(tensor, **field), *after)}] if tensor else []
    return dataclasses.replace(node, **changes[rng.integers(len(changes))])


@pytest.mark.filterwarnings("error")
def test_a_malformed_graph_gets_a_verdict(rng):
    refused = 0
    for _ in range(400):
        graph = random_operator(rng)
        graph = graph.replace(nodes=[node := damaged(graph.nodes[0], rng)])
        for target in (U55, "ethos-u85-128", "ethos-u-2020", "ethos-n78", "ethos-n-2020", "tflm"):
            report = qjax.check(graph, target)
            assert str(report) and json.dumps(report.to_dict())
            assert not report.ok or (node.inputs and node.outputs)
            refused += not report.ok
    assert refused > 1200


def test_an_empty_graph_is_fine():
    x = int8("x", 1, 8)
    assert qjax.check(Graph([x], [x], []), U55).ok


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: qjax.target("ethos-u55"), "did you mean.*ethos-u55-128.*ethos-n78.*litert"),
        (lambda: qjax.target(None), "unknown target None"),
        (lambda: qjax.target("missing.py"), "no file missing.py"),
        (lambda: qjax.target(U55, sram="plenty"), "positive number of bytes"),
        (lambda: qjax.target(U55, flash=0), "positive number of bytes"),
        (lambda: qjax.target("ethos-n78", sram=1000), "nothing estimates memory for ethos-n78"),
        (lambda: qjax.check(convolution()), "name one: ethos-u55-32"),
        (lambda: qjax.check("model.tflite", U55), r"export.load\(path\)"),
        (lambda: qjax.check(convolution(), U55, params={}), "leave out `params`"),
        (lambda: qjax.check(convolution(), qjax.target(U55, sram=999, memory_mode="Fast")), "Fast"),
        (lambda: qjax.Target("mine", "ADD", [len]), "must be a qjax.Rule"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(QjaxError, match=words):
        call()


def test_a_board_that_is_too_small_names_the_layers():
    graph = convolution(1, side=32, channels=64)
    assert qjax.check(graph, qjax.target(U55, sram=2**17, flash=2**16)).ok
    sram, flash = qjax.check(graph, qjax.target(U55, sram=2**15, flash=1000)).violations
    assert (sram.rule, sram.source, flash.rule) == ("budget.sram", "model.py:41", "budget.flash")
    needed = int(
        re.search(r"estimated (\d+) bytes, and must be at most 32768; at the peak: stem/conv", sram.message)[
            1
        ]
    )
    assert needed >= 32 * 32 * 64


def test_a_compiled_model_suits_only_its_own_npu(tmp_path):
    export.compile(convolution(), tmp_path / "compiled.tflite", "ethos-u85-256")
    compiled = export.load(tmp_path / "compiled.tflite")
    own = qjax.check(compiled, "ethos-u85-256")
    assert own.ok and not own.warnings
    other = qjax.check(compiled, U55)
    (violation,) = other.violations
    assert violation.message == "it was compiled for ethos-u85-256, and must be compiled for ethos-u55-128"
    assert "on the NPU" not in str(other) and qjax.check(compiled).target.name == "ethos-u85-256"


@pytest.fixture
def own_target(tmp_path):
    """The example of the docs, in a file."""
    path = tmp_path / "my_npu.py"
    path.write_text(re.search(r"```python\n(# my_npu.py.*?)```", (DOCS / "targets.md").read_text(), re.S)[1])
    return path


def test_a_target_of_the_users_own(own_target):
    (violation,) = qjax.check(convolution(), own_target).violations
    assert violation.message == "stride is (3, 3), and must be at most 2"
    assert qjax.check(convolution(1), str(own_target)).ok


def test_a_users_target_on_the_command_line(own_target, tmp_path):
    export.save(convolution(), tmp_path / "model.tflite")
    command = [
        sys.executable,
        "-c",
        "from qjax.cli import main; main()",
        "check",
        tmp_path / "model.tflite",
    ]
    done = subprocess.run([*command, "--target", own_target], capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "would run on the CPU of my-npu" in done.stdout


def test_rewrites_serve_a_users_target(own_target):
    x, y = Tensor("x", (1, 16, 16, 2), np.float32), Tensor("y", (1, 4, 4, 3), np.float32)
    weights = Tensor.constant("w", np.ones((3, 4, 4, 2), np.float32))
    graph = Graph(
        [x], [y], [Node("CONV_2D", [x, weights, None], [y], {"stride": (4, 4), "padding": "VALID"})]
    )
    fitted, (rewrite,) = fit(graph, qjax.target(own_target), lambda node: "int8")
    assert [(node.op, node.attrs["stride"]) for node in fitted.nodes] == [
        ("CONV_2D", (2, 2)),
        ("MAX_POOL_2D", (2, 2)),
    ]
    assert rewrite.rule == "conv.stride"
    assert fit(graph, qjax.target(own_target), lambda node: "float32") == (graph, [])


@pytest.mark.parametrize(
    ("text", "words"), [("1 / 0", "failed: ZeroDivisionError"), ("x = 1", "defines 0 targets")]
)
def test_a_faulty_target_file(text, words, tmp_path):
    (tmp_path / "faulty.py").write_text(text)
    with pytest.raises(QjaxError, match=words):
        qjax.target(tmp_path / "faulty.py")


def test_the_support_tables_are_current():
    regenerate = "run `python -m qjax.targets.tables > docs/support.md`"
    assert (DOCS / "support.md").read_text() == tables.markdown() + "\n", regenerate


def test_every_rule_has_its_own_id_and_a_fix():
    for target in TARGETS.values():
        assert len({rule.id for rule in target.rules}) == len(target.rules)
        assert all(rule.sentence.endswith(".") and rule.fix for rule in target.rules)


@pytest.mark.parametrize(
    "predicate",
    [lambda node: node.atrs["stride"], lambda node: node.attrs["strides"], lambda node: eval("nod")],
)
def test_a_typo_in_a_rule_is_blamed_on_the_rule(predicate):
    target = qjax.Target("mine", "CONV_2D", [qjax.Rule("my.stride", "CONV_2D", "Any.", predicate)])
    with pytest.raises(QjaxError, match=r"rule my\.stride failed at .*Mend the rule"):
        qjax.check(convolution(), target)


def test_a_misspelt_operator_is_refused_and_a_custom_one_is_not():
    for make in (
        lambda: qjax.Target("mine", "ADD FULY_CONNECTED"),
        lambda: qjax.Rule("mine", "fully_connected", "Any.", bool),
        lambda: qjax.ScalePolicy(per_tensor_weights="FullyConnected"),
    ):
        with pytest.raises(QjaxError, match="did you mean FULLY_CONNECTED"):
            make()
    assert qjax.Target("mine", [*OPERATOR_NAMES.values(), "edgetpu-custom-op", "MY_FILTER"]).operators


def test_one_cause_is_one_warning():
    tensors = [Tensor(f"t{index}", (1, 4), np.uint8, 0.1, 0) for index in range(6)]
    nodes = [
        Node(op, [x, x], [y])
        for op, (x, y) in zip(itertools.cycle(["ADD", "SUB"]), itertools.pairwise(tensors))
    ]
    (warning,) = qjax.check(Graph(tensors[:1], tensors[-1:], nodes), "ethos-u85-128").warnings
    assert (warning.index, warning.others) == (0, (1, 2, 3, 4))


def test_nothing_is_on_the_npu_where_the_compiler_stops():
    x, y, z = (Tensor(name, (1, 4), np.int16, 0.1) for name in "xyz")
    report = qjax.check(Graph([x], [z], [Node("ADD", [x, x], [y]), Node("HARD_SWISH", [y], [z])]), U55)
    assert [finding.op for finding in report.fatal] == ["HARD_SWISH"]
    assert report.placement == ["cpu", "cpu"]


def test_the_state_of_a_streaming_model_gets_a_fix_that_can_be_followed():
    x, state, y, following = (int8(name, 1, 4) for name in ("x", "state", "y", "following"))
    nodes = [Node("ADD", [x, state], [following]), Node("ADD", [x, following], [y])]
    report = qjax.check(with_variables(Graph([x, state], [y, following], nodes), [np.zeros((1, 4))]), U55)
    assert len(report.violations) == 4 and all("feedback=" in finding.fix for finding in report.violations)


@pytest.mark.parametrize("target", [U55, "ethos-u85-128"])
def test_check_warns_of_what_compile_repairs_and_says_so(target, tmp_path):
    x, y = int8("x", 1, 3, 4, 2), int8("y", 1, 1, 1, 2)
    graph = Graph(
        [x], [y], [Node("SUM", [x, Tensor.constant("axes", [1, 2], np.int32)], [y], {"keep_dims": True})]
    )
    (warning,) = qjax.check(graph, target).warnings
    assert warning.rule == "differs.sum-axes" and "`export.compile` repairs" in warning.fix
    assert export.compile(graph, tmp_path / "model.tflite", target).repairs


def test_a_predicates_docstring_is_the_sentence_of_its_rule():
    @rule("mine", "CONV_2D")
    def never(node):
        """It is
        no convolution.
        """
        return False

    (violation,) = qjax.check(convolution(), qjax.Target("mine", "CONV_2D", [never])).violations
    assert violation.message == "it breaks the rule: It is no convolution."


def test_replace_changes_one_part_of_a_target_and_keeps_the_others():
    old = qjax.target(U55, flash="1M")
    new = old.replace(sram=1024, cpu_rules=(), scales=qjax.ScalePolicy(per_tensor_weights="FULLY_CONNECTED"))
    assert (new.sram, new.flash, new.toolchain.cpu_rules) == (1024, 2**20, ())
    assert new.toolchain.matching is old.toolchain.matching and new.accelerator == U55


def test_a_scalar_result_in_a_file_is_on_the_cpu_of_2020():
    x, y = Tensor("x", (1, 8, 8, 8), np.uint8, 0.1, 0), Tensor("y", (), np.uint8, 0.1, 0)
    graph = Graph([x], [y], [Node("MUL", [x, Tensor.constant("c", 3, np.uint8, scale=0.1)], [y])])
    assert qjax.check(tflite.read(tflite.write(graph)), "ethos-u-2020").placement == ["cpu"]
