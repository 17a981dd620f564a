"""Budgets hold what firmware must reserve, in each memory mode, for a model or a file that is compiled already."""

import re

import numpy as np
import pytest

import qjax
from qjax import QjaxError, QjaxWarning, export
from qjax.export import tflite
from qjax.export.ethos_u import budgets, vela, vela_config
from qjax.graph import Graph, Node, Tensor
from qjax.targets.board import Board
from support import oracles
from support.graphs import random_inputs
from support.zoo import ZOO

U55, U65 = "ethos-u55-128", "ethos-u65-256"
INI = """\
[System_Config.Mine]
core_clock=400e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.015625
OffChipFlash_read_latency=64

[Memory_Mode.Base]
const_mem_area=Axi1
arena_mem_area=Axi0
cache_mem_area=Axi0

[Memory_Mode.Small]
inherit=Memory_Mode.Base
arena_cache_size=262144
"""


def convolutions(count=2, side=16, channels=32):
    rng, x = np.random.default_rng(0), Tensor("x", (1, side, side, channels), np.int8, 0.1, 0)
    tensors, nodes = [x], []
    for index in range(count):
        kernel = rng.integers(-127, 128, (channels, 3, 3, channels))
        operands = [tensors[-1], Tensor.constant(f"w{index}", kernel, np.int8, scale=0.001)]
        operands.append(Tensor.constant(f"b{index}", np.zeros(channels), np.int32, scale=1e-4))
        tensors.append(Tensor(f"y{index}", x.shape, np.int8, 0.1, 0))
        nodes.append(Node("CONV_2D", operands, tensors[-1:], {"padding": "SAME"}))
    return Graph([x], tensors[-1:], nodes)


def macros(header):
    return {
        name: int(value) for name, value in re.findall(r"#define MODEL_(\w+) (\d+)\n", header.read_text())
    }


@pytest.mark.parametrize(
    ("name", "mode", "in_sram"),
    [
        (U55, "Shared_Sram", "ARENA"),
        (U55, "Sram_Only", "ARENA DATA"),
        (U65, "Dedicated_Sram", "FAST_SCRATCH"),
    ],
)
def test_sram_is_what_the_header_tells_firmware_to_reserve(name, mode, in_sram, tmp_path):
    board = qjax.target(name, memory_mode=mode)
    written = export.compile(convolutions(), tmp_path / "model.cc", board, verify=False)
    sizes = macros(tmp_path / "model.h")
    sram, flash = sum(sizes[f"{buffer}_SIZE"] for buffer in in_sram.split()), sizes["DATA_SIZE"]
    assert (written.footprint.sram, written.footprint.flash) == (sram, flash) and sram > 16 * 16 * 32
    compiled = export.load(tmp_path / "model.cc")
    fitting = qjax.check(compiled, board.replace(sram=sram, flash=flash))
    assert fitting.ok and [warning.rule for warning in fitting.warnings] == ["budget.dram"] * (name == U65)
    missing = qjax.check(compiled, board.replace(sram=sram - 1, flash=flash - 1))
    assert [violation.rule for violation in missing.violations] == ["budget.sram", "budget.flash"]


@pytest.mark.parametrize("budget", [{"sram": "8K"}, {"flash": "4 KiB"}])
def test_a_model_that_misses_a_budget_is_not_written(budget, tmp_path):
    with pytest.raises(QjaxError, match=r"(?s)nothing is written.*must be at most (8192|4096)"):
        export.compile(convolutions(), tmp_path / "model.cc", qjax.target(U55, **budget), verify=False)
    assert not list(tmp_path.iterdir())


def test_vela_gets_less_where_tflms_records_would_not_fit():
    model = tflite.write(convolutions())
    roomy = vela.compile_bytes(model, U55, steps=False)
    board = qjax.target(U55, sram=roomy.summary.sram + 16)
    assert budgets.compile_within(model, board, {}).footprint.sram <= board.sram < roomy.footprint.sram


def test_a_large_budget_keeps_the_limit_of_the_memory_mode_and_dram_is_said(tmp_path):
    board = qjax.target(U65, sram="2M", memory_mode="Dedicated_Sram_256KB")
    with pytest.warns(QjaxWarning, match="bytes of DRAM"):
        compiled = export.compile(convolutions(3, side=96), tmp_path / "model.tflite", board, verify=False)
    assert 0 < compiled.footprint.sram <= 256 * 1024


@pytest.mark.parametrize(
    ("text", "size"), [("256K", 2**18), ("256 kb", 2**18), ("1.5MiB", 3 * 2**19), ("0x400", 1024), ("99", 99)]
)
def test_sizes(text, size):
    assert qjax.target(U55, sram=text).sram == size


def configuration(path, data):
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return vela_config.configuration(U55, Board(memory_mode="Small", config=path))


@pytest.mark.parametrize(
    "saved",
    [
        INI.encode("utf-8-sig"),
        INI.encode("utf-16"),
        INI.replace("\n", "\r\n"),
        ("; 400 \u00b5s, 50%\n" + INI).encode("latin-1"),
        INI.replace("\n", "\r"),
        INI.replace("\naxi0", "\n# ports\naxi0").replace("400e6", "400e6 ; Hz").replace("=64", "=64# cycles"),
        INI.replace("OffChipFlash_", "offchipflash_")
        .replace("Axi0", "AXI0")
        .replace("Memory_Mode", "memory_mode"),
        INI.replace("\nSram", "\n\tSram").replace("=", " = ").replace("262144", "256K"),
    ],
    ids=["BOM", "UTF-16", "CRLF", "Latin-1", "CR", "comments", "case", "spaces"],
)
def test_an_ini_reads_alike_however_it_is_saved(saved, tmp_path):
    clean = configuration(tmp_path / "clean.ini", INI)
    assert configuration(tmp_path / "saved.ini", saved) == clean
    assert (clean.system.name, clean.cache_size, clean.model_in) == ("Mine", 2**18, "flash")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("core_clock", "core_clok", "did you mean core_clock"),
        ("0.015625", "0,015625", "must be a positive number"),
        ("=Sram", "=Ram", "must be one of Sram"),
        ("=Memory_Mode.Base", "=Memory_Mode.Small", "inherits from itself"),
        ("=Memory_Mode.Base", "=Base", "which the file lacks"),
        ("axi0_port=Sram", "axi0_port", "line 3"),
        (
            "[Memory_Mode.Base]",
            "[System_Config.Other]\n[Memory_Mode.Base]",
            "name a system_config: Mine, Other",
        ),
    ],
)
def test_a_faulty_ini_is_refused_with_the_cause(old, new, message, tmp_path):
    with pytest.raises(QjaxError, match=message):
        configuration(tmp_path / "board.ini", INI.replace(old, new))


def test_vela_compiles_with_every_setting_of_a_commented_ini(tmp_path):
    """Vela's own reading of the clean file is the oracle."""
    model = tflite.write(convolutions(1))
    (tmp_path / "clean.ini").write_text(INI.replace("Mine", "Theirs"))
    (tmp_path / "saved.ini").write_text(INI.replace("\nOffChipFlash_clock", "\n# slow\noffchipflash_clock"))
    (tmp_path / "model.tflite").write_bytes(model)
    arguments = ["--config=./clean.ini", "--system-config=Theirs", "--memory-mode=Small", "--output-dir=."]
    vela._run([*arguments, f"--accelerator-config={U55}", "model.tflite"], tmp_path, U55, 60)
    ours = vela.compile_bytes(model, U55, memory_mode="Small", config=tmp_path / "saved.ini", steps=False)
    assert ours.model == (tmp_path / "model_vela.tflite").read_bytes()
    assert ours.summary.cycles == vela._read_summary(tmp_path).cycles


def test_what_a_compiled_file_left_on_the_cpu_stays_there():
    graph = convolutions()
    compiled = tflite.read(vela.compile_bytes(tflite.write(graph), U55, steps=False).model)
    (y,) = compiled.outputs
    z = Tensor("z", y.shape, np.int8, 0.2, 0)
    report = qjax.check(compiled.replace(nodes=[*compiled.nodes, Node("ADD", [y, y], [z])], outputs=[z]))
    assert report.placement == ["npu", "cpu"] and [v.rule for v in report.violations] == ["compiled.cpu"]


def field(name):
    path = ZOO.parent / "field" / f"{name}.tflite"
    if not path.exists():
        pytest.skip("no folder of vendors' files beside the third-party models")
    return export.load(path)


def test_a_vendors_transformer_is_half_on_the_cpu():
    report = qjax.check(field("himax_kwt1_vela"))
    assert (report.target.name, report.placement.count("cpu"), report.ok) == ("ethos-u55-64", 48, False)


def test_bool_inputs_and_outputs_compile_for_the_u55(tmp_path):
    graph = convolutions(1, side=4, channels=4)
    (x,), (y,) = graph.inputs, graph.outputs
    mask, above = Tensor("mask", y.shape, bool), Tensor("above", y.shape, bool)
    z = Tensor("z", y.shape, np.int8, 0.1, 0)
    nodes = [*graph.nodes, Node("SELECT_V2", [mask, x, y], [z]), Node("GREATER", [z, x], [above])]
    graph = Graph([x, mask], [above, z], nodes)
    assert qjax.check(graph, U55).placement == ["npu", "cpu", "cpu"]
    export.compile(graph, tmp_path / "model.tflite", U55)
    compiled = export.load(tmp_path / "model.tflite")
    assert [node.op for node in compiled.nodes] == ["ethos-u", "SELECT_V2", "GREATER"]
    inputs = random_inputs(np.random.default_rng(0), graph)
    oracles.assert_equal(export.emulate(compiled)(*inputs), oracles.tflm(graph, *inputs))


def test_check_says_when_vela_compiles_nothing():
    x, y, state = Tensor("x", (1, 2, 3), np.float32), Tensor("y", (1, 2, 3), np.float32), np.zeros((1, 3))
    gates = [Tensor.constant("w", np.ones((3, 3)), np.float32)] * 8
    biases = [Tensor.constant("b", np.ones(3), np.float32)] * 4
    states = [Tensor(name, state.shape, np.float32, variable=True) for name in "hc"]
    operands = [x, *gates, *[None] * 3, *biases, None, None, *states, *[None] * 4]
    graph = Graph([x], [y], [Node("UNIDIRECTIONAL_SEQUENCE_LSTM", operands, [y])])
    report = qjax.check(graph, U55)
    assert report.fatal and "nothing compiles" in str(report)
    with pytest.raises(vela.VelaError):
        vela.compile_bytes(tflite.write(graph), U55, steps=False)


@pytest.mark.parametrize(
    "option",
    [
        {"optimise": True},
        {"flags": [1]},
        {"time_limit": "1"},
        {"memory_mode": 3},
        {"config": True},
        {"optimize": "Size"},
    ],
)
def test_a_bad_option_is_named(option):
    with pytest.raises(QjaxError, match=next(iter(option))):
        export.estimate(convolutions(1), U55, **option)
