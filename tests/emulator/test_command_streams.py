"""Streams assembled here, for what Vela seldom emits and for what it never should."""

import math
import struct
from fractions import Fraction

import numpy as np
import pytest
from ethosu import mlw_codec
from ethosu.vela.ethos_u55_regs import ethos_u55_regs as arm

from qjax import QjaxError, emulator
from qjax.emulator.compression import decompress
from qjax.emulator.datapath.scaling import Rounding, Scale
from qjax.emulator.u55.decoder import U55Decoder
from qjax.emulator.u85.decoder import U85Decoder

CODES = {name: code for code, name in {**U55Decoder.REGISTERS, **U55Decoder.OPERATIONS}.items()}
U85_CODES = {name: code for code, name in {**U85Decoder.REGISTERS, **U85Decoder.OPERATIONS}.items()}
U55_128, U65_256, U85_256 = 7, 1 << 28 | 8, 2 << 28 | 8


def assemble(configuration=U55_128, **commands):
    """A payload of commands in the order given, and STOP. Underscores after a name let it come again."""
    words = []
    for name, value in {**commands, "STOP": 0}.items():
        code = (U85_CODES if configuration == U85_256 else CODES)[name.rstrip("_")]
        if code & 0x4000:
            high = value >> 32 & (0xFF if value < 0 else 0xFFFF)
            words += [code | high << 16, value & 0xFFFFFFFF]
        else:
            words.append(code | (value & 0xFFFF) << 16)
    return b"COP1" + struct.pack(f"<{4 + len(words)}I", 1, configuration, 0, 2 | len(words) << 16, *words)


def copy(**changes):
    """Registers with which an average pool copies 4x4x2 int8 values from address 0 to 32."""
    registers = {"OFM_HEIGHT_M1": 3, "OFM_WIDTH_M1": 3, "OFM_DEPTH_M1": 1, "OFM_SCALE": 1, "OFM_BASE0": 32}
    for name in ("IFM", "OFM"):
        layout = {"REGION": 1, "STRIDE_Y": 8, "STRIDE_X": 2, "WIDTH0_M1": 3, "HEIGHT0_M1": 3, "HEIGHT1_M1": 3}
        registers |= {f"{name}_{key}": value for key, value in layout.items()}
    types = {"IFM_PRECISION": 1, "OFM_PRECISION": 0x101, "ACTIVATION_MIN": -128, "ACTIVATION_MAX": 127}
    return registers | types | changes


def run(payload, constants=b""):
    """The upper 32 of 64 bytes, for two samples whose lower ones count up."""
    memory = {1: np.zeros((2, 64), np.uint8)}
    memory[1][:, :32] = np.arange(64).reshape(2, 32)
    emulator.decode(payload, constants, {1: 64}).run(memory)
    return memory[1][:, 32:]


SAMPLES = np.arange(64).reshape(2, 4, 4, 2)


def test_the_commands_are_arms():
    theirs = {code.name[8:]: code.value for code in arm.cmd0 if code.name.startswith("NPU_SET_")}
    theirs |= {code.name[7:]: code.value for code in arm.cmd0 if code.name.startswith("NPU_OP_")}
    theirs |= {code.name[8:]: code.value | 0x4000 for code in arm.cmd1}
    assert {name: code for name, code in theirs.items() if not name.startswith("USER_DEFINED")} == CODES


def test_four_tiles():
    corners = {"IFM_BASE0": 20, "IFM_BASE1": 16, "IFM_BASE2": 4, "IFM_BASE3": 0}
    cuts = {"IFM_WIDTH0_M1": 1, "IFM_HEIGHT0_M1": 1, "IFM_HEIGHT1_M1": 1}
    result = run(assemble(**copy(**corners, **cuts), POOL=1))
    np.testing.assert_array_equal(result.reshape(SAMPLES.shape), np.roll(SAMPLES, (2, 2), (1, 2)))


@pytest.mark.parametrize("configuration", [U55_128, U65_256])
def test_a_negative_stride_reverses(configuration):
    result = run(assemble(configuration, **copy(OFM_BASE0=56, OFM_STRIDE_Y=-8), POOL=1))
    np.testing.assert_array_equal(result.reshape(SAMPLES.shape), SAMPLES[:, ::-1])


@pytest.mark.parametrize("source_region", [0, 1])
def test_dma_scatters_in_three_dimensions(source_region):
    regions = {"DMA0_SRC_REGION": source_region, "DMA0_DST_REGION": 1 | 2 << 9, "DMA0_DST": 32}
    shape = {"DMA0_LEN": 2, "DMA0_SIZE0": 3, "DMA0_SIZE1": 2, "DMA0_SKIP0": 2, "DMA0_SKIP1": 10}
    result = run(assemble(U65_256, **regions, **shape, DMA_START=0), bytes(range(32, 44)))
    expected = np.zeros((2, 4, 4), int)
    expected[:, :3, :2] = np.arange(32, 44).reshape(2, 3, 2)
    np.testing.assert_array_equal(result[1], expected.ravel())


def test_a_staged_constant_reaches_the_operation_that_reads_it():
    staged = {"DMA0_DST_REGION": 1, "DMA0_LEN": 32, "DMA_START": 0}
    memory = {1: np.zeros((2, 64), np.uint8)}
    emulator.decode(assemble(**staged, **copy(), POOL=1), bytes(range(32)), {1: 64}, [(1, 32, 32)]).run(
        memory
    )
    np.testing.assert_array_equal(memory[1][:, 32:], [range(32)] * 2)


def half_up(value):
    return (value + Fraction(1, 2)) // 1


def half_away(value):
    return half_up(value) if value > 0 else -half_up(-value)


def exactly_scaled(value, multiplier, shift, rounding, first_shift):
    exact = Fraction(value * multiplier, 2**shift)
    if rounding in (Rounding.DOUBLE, Rounding.DOUBLE_UP) and shift > first_shift:
        rounded = Fraction(half_up(Fraction(value * multiplier, 2**first_shift)), 2 ** (shift - first_shift))
        return half_away(rounded) if rounding == Rounding.DOUBLE else half_up(rounded)
    once = {Rounding.TRUNCATE: math.trunc, Rounding.FLOOR: math.floor, Rounding.SYMMETRIC: half_away}
    return once.get(rounding, half_up)(exact)


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize(("bits", "first_shift"), [(8, 11), (31, 31), (47, 31)])
def test_scaling_is_exact_beyond_64_bits(rng, rounding, bits, first_shift):
    values, shifts = rng.integers(-(2**bits), 2**bits, (20, 64)), np.arange(64)
    multipliers = np.where(rng.random(64) < 0.5, rng.integers(0, 2**32, 64), 1 << rng.integers(0, 32, 64))
    bias = rng.integers(-99, 99, 64)
    expected = [
        [
            exactly_scaled(*map(int, each), rounding, first_shift)
            for each in zip(row, multipliers, shifts, strict=True)
        ]
        for row in values + bias
    ]
    scale = Scale(multipliers, shifts, rounding, bias, first_shift)
    limit = 2**40
    np.testing.assert_array_equal(scale(values.copy()).clip(-limit, limit), np.clip(expected, -limit, limit))
    positive = scale.for_positive_results()(values.copy())
    np.testing.assert_array_equal(positive.clip(0, limit), np.clip(expected, 0, limit))


@pytest.mark.parametrize("density", [1, 0.7, 0.2, 0.01, 0])
@pytest.mark.parametrize("spread", [0.7, 4, 30, 1000])
def test_decompression_undoes_arms_compression(rng, density, spread):
    smooth = rng.normal(0, spread, 3000).round().clip(-255, 255)
    few = rng.choice(rng.integers(-255, 256, 7), 1500)
    weights = (np.concatenate([smooth, few, smooth[:500] // 4]) * (rng.random(5000) < density)).astype(int)
    np.testing.assert_array_equal(decompress(bytes(mlw_codec.encode(weights.tolist())), 5000), weights)


def test_weights_that_are_cut_short_or_too_many_are_refused(rng):
    data = bytes(mlw_codec.encode(rng.integers(-20, 20, 400).tolist()))
    for size in range(len(data.rstrip(b"\xff")) - 1):
        with pytest.raises(QjaxError, match="truncated"):
            decompress(data[:size], 400)
    with pytest.raises(QjaxError, match="more than the 399"):
        decompress(data, 399)


GOOD = assemble(**copy(), POOL=1)
DAMAGED = {
    "not with COP1": b"COP3" + GOOD[4:],
    "payload is truncated": GOOD[:-4],
    "without a STOP": GOOD[:-4] + struct.pack("<I", CODES["IRQ"]),
    "unknown command 0x0004 at byte 0": GOOD[:20] + struct.pack("<I", 4) + GOOD[24:],
    "unknown driver action 9": GOOD[:4] + struct.pack("<I", 9) + GOOD[8:],
    "unknown NPU": assemble(3),
    "the OFM covers bytes 33 to 65 of region 1, which has 64": assemble(**copy(OFM_BASE0=33), POOL=1),
    "the IFM covers bytes -24 to 8": assemble(**copy(IFM_STRIDE_Y=-8), POOL=1),
    "the IFM is in region 5": assemble(**copy(IFM_REGION=5), POOL=1),
    "overwrite the constants": assemble(**copy(OFM_REGION=0), POOL=1),
    "overwrite itself": assemble(**copy(OFM_STRIDE_Y=0, OFM_HEIGHT_M1=999, OFM_HEIGHT0_M1=999), POOL=1),
    "the IFM would be -5x4x2": assemble(**copy(IFM_PAD_TOP=9), POOL=1),
    "too large": assemble(**copy(KERNEL_WIDTH_M1=65535, KERNEL_HEIGHT_M1=65535), POOL=1),
    "reserved value 3": assemble(**copy(IFM_UPSCALE=3), POOL=1),
    "no pooling mode 3": assemble(**copy(), POOL=3),
    "no elementwise mode 10": assemble(**copy(), ELEMENTWISE=10),
    "no DMA has filled": assemble(**copy(ACTIVATION=16), POOL=1),
    "weights are truncated": assemble(**copy(), CONV=0),
    "the weight stream covers bytes 0 to 80": assemble(**copy(WEIGHT_LENGTH=80), CONV=0),
    "the source covers bytes 0 to 65": assemble(DMA0_DST_REGION=1, DMA0_LEN=65, DMA_START=0),
    "bytes 24576 to 24592 of SHRAM": assemble(DMA0_DST_REGION=256, DMA0_DST=24576, DMA0_LEN=16, DMA_START=0),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_stream_is_refused(message):
    with pytest.raises(QjaxError, match=message):
        run(DAMAGED[message], bytes(64))


SUM_POOL, FROM_KEPT, FROM_IFM2, KEEP, CHAINED, NO_STORAGE = 3, 1 << 4, 2 << 4, 1 << 6, 2 << 14, 3 << 14
BLOCK = {"OFM_BLK_HEIGHT_M1": 3, "OFM_BLK_WIDTH_M1": 3, "OFM_BLK_DEPTH_M1": 15}
UNIT_SCALES = {"IFM_SCALE": 1, "IFM2_SCALE": 1}
SCALAR = {"IFM2_BROADCAST": 8, "IFM2_PRECISION": 1 | NO_STORAGE, **UNIT_SCALES}


def u85(operations, **changes):
    return assemble(U85_256, **copy(**changes), **operations)


def run_signed(payload, constants=b""):
    return run(payload, constants).view(np.int8).reshape(SAMPLES.shape)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        (0, [-2, -2, -1, 0, 2, 2]),
        (1, [-1, -1, 0, 0, 1, 2]),
        (2, [-1, -1, 0, 0, 2, 2]),
        (3, [-2, -1, -1, 0, 1, 2]),
        (4, [-1, -1, 0, 0, 1, 1]),
        (5, [-2, -2, -1, 0, 1, 1]),
    ],
)
def test_the_u85s_six_roundings(code, expected):
    """Of -12, -11, -4, 1, 11 and 12 eighths, with the first of two roundings at halves of the result."""
    scale = code << 45 | 29 << 38 | 3 << 32 | 1
    result = run_signed(u85({"POOL": SUM_POOL}, OFM_SCALE=scale, IFM_ZERO_POINT=16))
    assert result.ravel()[[4, 5, 12, 17, 27, 28]].tolist() == expected


@pytest.mark.parametrize(
    ("mode", "scalar", "function"),
    [
        (10, 2, lambda x: (x & 255) >> 2),
        (11, -3, lambda x: np.trunc(x / -3)),
        (35, 0x55, lambda x: x ^ 0x55),
        (42, 6, lambda x: x & ~6),
        (18, -2, lambda x: -1 * (x >= -2)),
    ],
)
def test_elementwise_modes_with_a_scalar(mode, scalar, function):
    payload = u85({"ELEMENTWISE": mode}, **SCALAR, OP_SCALAR=scalar & 0xFFFFFFFF, IFM_ZERO_POINT=20)
    np.testing.assert_array_equal(run_signed(payload), function(SAMPLES - 20))


def test_sums_start_from_the_ifm2_and_from_one_another():
    ifm2 = {"IFM2_PRECISION": 9, "IFM2_WIDTH0_M1": 3, "IFM2_HEIGHT0_M1": 3, "IFM2_STRIDE_Y": 8}
    steps = {"ACC_FORMAT": FROM_IFM2 | KEEP, "POOL": SUM_POOL, "ACC_FORMAT_": FROM_KEPT, "POOL_": SUM_POOL}
    starts = np.arange(-40, 40, 10, dtype=np.int32)
    result = run_signed(u85(steps, **ifm2, **BLOCK), starts.tobytes())
    np.testing.assert_array_equal(result, np.minimum(starts.reshape(4, 1, 2) + 2 * SAMPLES, 127))


def test_a_table_number_counts_in_tables_of_its_size():
    table = (np.arange(256) * 100).astype(np.int16)
    load = {"DMA0_DST_REGION": 256, "DMA0_DST": 1024, "DMA0_LEN": 512, "DMA_START": 0, "POOL": SUM_POOL}
    wide = {"OFM_PRECISION": 0x103, "OFM_HEIGHT_M1": 1, "OFM_STRIDE_X": 4, "OFM_STRIDE_Y": 16}
    result = run(u85(load, **wide, ACTIVATION=5 | 2 << 5), table.tobytes())
    np.testing.assert_array_equal(result.view(np.int16), table[128 + SAMPLES[:, :2].reshape(2, -1)])


def test_arg_max_down_the_rows():
    window = {"KERNEL_HEIGHT_M1": 3, "OFM_HEIGHT_M1": 0, "IFM_BASE0": 16, "IFM_STRIDE_Y": -8}
    tiles = {"IFM_HEIGHT0_M1": 0, "IFM_BASE2": 24}  # so the rows are 2, 3, 2 and 1
    payload = u85({"POOL": 7}, **window, **tiles, OFM_SCALE=5 << 45 | 16 << 32 | 1)
    np.testing.assert_array_equal(run(payload)[:, :8], np.ones((2, 8)))


def test_the_u85_divides_an_average_itself_whatever_its_scale():
    """Vela 4.1 leaves the reciprocal of the count in the register."""
    window = {"KERNEL_HEIGHT_M1": 3, "OFM_HEIGHT_M1": 0, "OFM_SCALE": 32 << 32 | 1 << 30}
    payload = u85({"POOL": 1}, **window)
    np.testing.assert_array_equal(run(payload)[:, :8], SAMPLES.mean(axis=1).reshape(2, 8))
    assert "average pool" in emulator.decode(payload, b"", {1: 64}).assumptions[0]


GATHER = {"DMA0_SRC_REGION": 1 | 1 << 9 | 1 << 11, "DMA0_DST_REGION": 1, "DMA0_LEN": 4, "DMA0_SIZE0": 2}
U85_POOL, U85_ADD, U85_DMA = {"POOL": SUM_POOL}, {"ELEMENTWISE": 1}, {"DMA_START": 0}
NOT_EMULATED = {
    "BRANCH at byte 0 .* branches": assemble(U85_256, BRANCH=0),
    "3x1 tiles": u85(U85_POOL, IFM_PRECISION=1 | 1 << 14),
    "sub-kernels of 4x4": u85({"CONV": 0}, KERNEL_STRIDE=32),
    "did not keep": u85(U85_POOL, ACC_FORMAT=FROM_KEPT),
    "keep 4x4x2 accumulators, and a block has 1x1x1": u85(U85_POOL, ACC_FORMAT=KEEP),
    "AVERAGE pool whose accumulators": u85({"POOL": 1}, ACC_FORMAT=KEEP, **BLOCK),
    "more than its index": u85({"POOL": 6}),
    "replicates more than one pixel": u85({"RESIZE": 1}, KERNEL_WIDTH_M1=1),
    "64-bit IFM": u85(U85_ADD, IFM_PRECISION=13),
}
DAMAGED_U85 = {
    "unknown command 0x0123": assemble(U55_128, PARALLEL_MODE=0).replace(b"\7\0\0\0", b"\x08\0\0\x20", 1),
    "chain buffer that holds nothing": u85(U85_ADD, **SCALAR, IFM_PRECISION=1 | CHAINED),
    "no region could take": u85(
        U85_ADD, **SCALAR, OFM_PRECISION=0x101 | CHAINED, OFM_DEPTH_M1=999, IFM_BROADCAST=4
    ),
    "disagree on whether it is a scalar": u85(U85_ADD, IFM2_BROADCAST=8),
    "its storage is CHAINED": u85(U85_POOL, IFM_PRECISION=1 | CHAINED),
    "the OFM's storage is NONE": u85(U85_POOL, OFM_PRECISION=0x101 | NO_STORAGE),
    "only one of those": u85(U85_POOL, OFM_PRECISION=0x101 | 1 << 9 | 1 << 11),
    "reserved value 4 at bit 11": u85(U85_POOL, OFM_PRECISION=0x101 | 4 << 11),
    "reserved value 6 at bit 45": u85(U85_POOL, OFM_SCALE=6 << 45),
    "no elementwise mode 12": u85({"ELEMENTWISE": 12}),
    "table gives int16, and the OFM is int8": u85(U85_POOL, ACTIVATION=8),
    "no DMA has filled": u85(U85_POOL, ACTIVATION=4),
    "steps of 0/1, but 1/1": u85({"RESIZE": 2}, RESIZE_X_STEP=1 << 36),
    "make a 1x1 kernel": u85({"CONV": 1}, KERNEL_WIDTH_M1=1, IFM_PAD_LEFT=1),
    "weights are truncated": u85({"CONV": 0}, ACC_FORMAT=1 << 8),
    "the source covers bytes 0 to 68": u85(U85_DMA, **GATHER, DMA0_IDX_MAX=16, DMA0_SRC_STRIDE0=4),
    "the list of indices covers bytes 60 to 68": u85(U85_DMA, **GATHER, DMA0_IDX=60),
}


@pytest.mark.parametrize("message", [*NOT_EMULATED, *DAMAGED_U85])
def test_a_u85_stream_is_refused_by_name(message):
    with pytest.raises(QjaxError, match=message) as raised:
        run((NOT_EMULATED | DAMAGED_U85)[message], bytes(64))
    assert isinstance(raised.value, emulator.NotEmulated) == (message in NOT_EMULATED)
