"""Each ONNX operator that qjax reads, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto

from qjax.export.onnx.operators import DEFINITIONS
from support.onnx_models import Model, assert_reads

pytestmark = pytest.mark.slow
IMAGE = (1, 4, 7, 6)


def reals(*values):
    return np.array(values, np.float32)


def functions(m, x):
    plain = "Abs Cos Exp HardSwish Identity Mish Neg Relu Sigmoid Sign Sin Softplus Softsign Tanh Selu Elu Dropout"
    positive = m.Add(m.Abs(x), 0.5)
    return [
        *(getattr(m, name)(x) for name in plain.split()),
        *(getattr(m, name)(positive) for name in ("Log", "Reciprocal", "Sqrt")),
        *(getattr(m, name)(x, alpha=0.3) for name in ("LeakyRelu", "ThresholdedRelu", "Celu", "HardSigmoid")),
        m.Gelu(x),
        m.Gelu(x, approximate="tanh"),
        m.Mul(m.Mul(x, m.Add(m.Erf(m.Div(x, 2**0.5)), 1.0)), 0.5),
        m.PRelu(x, m.weights(4, 1, 1)),
        m.Clip(x, -0.5, 0.7),
        m.Clip(x, None, 0.7),
        m.Pow(x, 3),
        m.Pow(positive, 0.3),
    ]


def arithmetic(m, x):
    y, above = m.Tanh(m.Mul(x, m.weights(6))), m.Greater(x, 0.2)
    masks = [getattr(m, name)(x, y) for name in ("Equal", "GreaterOrEqual", "Less", "LessOrEqual")]
    counts = m.Add(m.Cast(above, to=TensorProto.INT64), np.arange(-3, 3))
    return [
        *(getattr(m, name)(x, y) for name in ("Add", "Sub", "Mul")),
        *(getattr(m, name)(x, y, m.weights(7, 1)) for name in ("Sum", "Mean", "Max", "Min")),
        m.Div(x, m.Add(y, 2.0)),
        *masks,
        *(getattr(m, name)(above, masks[2]) for name in ("And", "Or", "Xor")),
        m.Where(m.Not(above), x, y),
        m.Where(m.IsNaN(x), 0.0, y),
        m.CastLike(above, x),
        m.Mod(counts, 2),
        m.Div(counts, 2),
        m.OneHot(counts, 4, reals(0.1, 0.9), axis=1),
    ]


def reductions(m, x):
    names = "L1 L2 LogSumExp Max Mean Min Prod Sum SumSquare"
    return [
        *(getattr(m, f"Reduce{name}")(x, [1], keepdims=0) for name in names.split()),
        m.ReduceLogSum(m.Abs(x), [-1, 2]),
        m.ReduceMean(x),
        m.ArgMax(x, axis=1),
        m.ArgMin(m.Relu(x), axis=-1, keepdims=0, select_last_index=1),
        m.Softmax(x, axis=1),
        m.LogSoftmax(x),
        m.GlobalAveragePool(x),
        m.GlobalMaxPool(x),
        m.CumSum(x, 2, exclusive=1, reverse=1),
    ]


def normalisations(m, x):
    w = m.weights
    return [
        m.BatchNormalization(x, w(4), w(4), w(4), m.Exp(w(4))),
        m.LayerNormalization(x, w(7, 6), w(7, 6), axis=2),
        m.RMSNormalization(x, w(6)),
        m.InstanceNormalization(x, w(4), w(4)),
        m.Reshape(m.InstanceNormalization(m.Reshape(x, [0, 2, -1]), w(2), w(2)), m.Shape(x)),
        m.GroupNormalization(x, w(4), w(4), num_groups=2),
        m.LpNormalization(x, axis=1),
        m.LpNormalization(x, p=1),
    ]


def layers(m, x):
    w, rows = m.weights, m.Flatten(x, axis=2)
    return [
        m.Conv(x, w(6, 2, 3, 2), w(6), group=2, strides=[2, 1], pads=[1, 0, 2, 1], dilations=[1, 2]),
        m.Conv(x, w(4, 1, 2, 2), group=4, auto_pad="SAME_LOWER"),
        m.Conv(m.Unsqueeze(x, [1]), w(2, 1, 2, 3, 3), auto_pad="SAME_UPPER", strides=[1, 2, 2]),
        m.ConvTranspose(x, w(4, 3, 3, 3), w(6), group=2, strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]),
        m.ConvTranspose(x, w(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
        m.ConvTranspose(x, w(4, 2, 3, 3), strides=[2, 2], output_shape=[14, 12]),
        m.Gemm(rows, w(3, 42), w(3), transB=1, alpha=0.5, beta=2.0),
        m.Gemm(rows, w(4, 3), transA=1),
        m.MatMul(x, m.Transpose(x, perm=[0, 1, 3, 2])),
        m.Einsum(x, w(6, 4), equation="nchw,wc->nh"),
    ]


def pools(m, x):
    odd = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}
    return [
        m.MaxPool(x, **odd, ceil_mode=1),
        m.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 1]),
        m.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
        *(m.AveragePool(x, **odd, ceil_mode=up, count_include_pad=pad) for up in (0, 1) for pad in (0, 1)),
        m.AveragePool(x, kernel_shape=[2, 3], auto_pad="SAME_UPPER"),
    ]


def movements(m, x):
    pieces, most = m.SplitToSequence(x, 3, axis=2), np.iinfo(np.int64).max
    return [
        m.Squeeze(m.Slice(x, [1, -1], [2, -most], [1, 3], [1, -2]), [1]),
        m.Slice(x, [-100], [most], [2], [3]),
        *m.Split(x, axis=2, num_outputs=3, results=3),
        *m.Split(x, [1, 3], axis=1, results=2),
        m.SequenceAt(pieces, -1),
        m.ConcatFromSequence(m.SequenceConstruct(x, m.Neg(x)), axis=1, new_axis=1),
        m.Concat(x, m.weights(1, 1, 7, 6), axis=1),
        m.Expand(m.Unsqueeze(x, [1]), [2, 1, 1, 1]),
        m.Tile(x, [1, 2, 1, 2]),
        *(m.Pad(x, [0, 0, 1, 2, 0, 0, 2, 1], mode=mode) for mode in ("reflect", "edge", "wrap")),
        m.Pad(x, [2, -1], 0.5, [-1]),
        m.Gather(x, np.array([[0, -1], [2, 2]]), axis=2),
        m.GatherElements(x, np.arange(8).reshape(1, 2, 4, 1) % 6, axis=3),
        m.GatherND(x, np.array([[[0, 1], [3, 6]]]), batch_dims=1),
        m.ScatterND(x, np.array([[0, 2]]), m.weights(1, 7, 6)),
        m.Trilu(x, 1),
        *(m.DepthToSpace(m.Concat(x, m.Neg(x), axis=1), blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
        m.SpaceToDepth(m.Slice(x, [1], [7], [2]), blocksize=2),
    ]


def resizes(m, x):
    coordinates = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric")
    scales = reals(1, 1, 1.5, 0.6)
    return [
        *(m.Resize(x, None, scales, mode="linear", coordinate_transformation_mode=c) for c in coordinates),
        *(
            m.Resize(x, None, scales, nearest_mode=r)
            for r in ("round_prefer_floor", "round_prefer_ceil", "ceil")
        ),
        m.Resize(x, None, None, [14, 12], axes=[2, 3], nearest_mode="floor"),
        *(m.Resize(x, None, scales, mode="cubic", exclude_outside=outside) for outside in (0, 1)),
        *(
            m.Resize(x, None, None, [1, 4, 3, 4], mode=mode, antialias=1, exclude_outside=outside)
            for mode in ("linear", "cubic")
            for outside in (0, 1)
        ),
    ]


def signals(m, x):
    signal = m.Reshape(x, [1, -1, 1])
    spectrum = m.DFT(signal, 16, 1)
    return [
        spectrum,
        m.DFT(spectrum, None, 1, inverse=1),
        m.DFT(signal, 12, 1, onesided=1),
        m.STFT(signal, 32, m.HannWindow(64), 64),
    ]


def recurrences(m, x):
    steps, w = m.Transpose(m.Gather(m.Slice(x, [0], [2], [2]), 0, axis=1), perm=[1, 0, 2]), m.weights
    both = {"hidden_size": 2, "direction": "bidirectional"}
    lengths = np.array([1], np.int32)
    return [
        *m.LSTM(
            steps, w(2, 8, 6), w(2, 8, 2), w(2, 16), None, w(2, 1, 2), w(2, 1, 2), w(2, 6), **both, results=3
        ),
        *m.GRU(steps, w(2, 6, 6), w(2, 6, 2), w(2, 12), lengths, **both, linear_before_reset=1, results=2),
        m.GRU(steps, w(1, 6, 6), w(1, 6, 2), w(1, 12), hidden_size=2),
        m.RNN(steps, w(1, 2, 6), w(1, 2, 2), hidden_size=2, direction="reverse", activations=["Relu"]),
    ]


def attributes_of_old_opsets(m, x):
    return [
        m.Softmax(x, axis=2),
        m.Clip(x, min=0.0),
        m.Pad(x, pads=[0, 0, 1, 0, 0, 0, 0, 1], value=1.0),
        m.Unsqueeze(m.ReduceSum(m.Slice(x, starts=[1], ends=[3], axes=[1]), axes=[2], keepdims=0), axes=[1]),
        *m.Split(x, split=[1, 3], axis=1, results=2),
        m.Upsample(x, reals(1, 1, 2, 2), mode="linear"),
    ]


OPSETS = {
    **dict.fromkeys((functions, arithmetic, reductions, layers, pools, movements, resizes, signals), 21),
    normalisations: 23,
    recurrences: 14,
    attributes_of_old_opsets: 9,
}


def built(case):
    m = Model(OPSETS[case])
    return m, case(m, m.input("x", IMAGE))


@pytest.mark.parametrize("case", OPSETS)
def test_against_onnx_runtime(case, tmp_path):
    m, outputs = built(case)
    assert_reads(m.save(tmp_path, outputs), IMAGE)


def test_every_operator_has_a_case():
    assert DEFINITIONS.keys() - {node.op_type for case in OPSETS for node in built(case)[0].nodes} == set()
