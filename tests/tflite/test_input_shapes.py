"""`export.load(path, input_shapes=...)`. The oracle is LiteRT, on the same model written for the new size."""

import dataclasses

import file_forms as forms
import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from file_forms import conv, dense, kernel, model
from small_models import classifier as integer_classifier

import qjax
from qjax import QjaxError, export
from qjax.export import tflite
from qjax.export.input_shapes import resolve
from qjax.graph import Tensor
from support.graphs import indices, random_inputs
from support.oracles import assert_equal, litert

slow = pytest.mark.slow


@pytest.fixture
def load(tmp_path):
    def loaded(graph, *arguments, **keywords):
        (tmp_path / "model.tflite").write_bytes(tflite.write(graph))
        return export.load(tmp_path / "model.tflite", *arguments, **keywords)

    return loaded


def resized_litert(file, x):
    interpreter = Interpreter(model_content=file, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    (given,) = interpreter.get_input_details()
    interpreter.resize_tensor_input(given["index"], x.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(given["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    "given",
    [
        [(1, 5), None],
        [[-1, 5], (1, 3)],
        {"a": (None, 5)},
        {0: np.array([1, 5])},
        {"alias": (1, 5), "b": (1, 3)},
    ],
)
def test_the_ways_to_give_shapes(given):
    assert resolve(given, ["a", "b"], [(None, None), (None, 3)], {"alias": 0}) == [(1, 5), (1, 3)]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, r"leaves sizes of 'a' open.*\n.*\{'a': \(1, \?\)\}"),
        ((1, 5), r"has 1 shape\(s\), and the model has 2 input\(s\): 'a', 'b'"),
        ({"c": (1, 5)}, "has the key 'c'"),
        ({2: (1, 5)}, "has the key 2"),
        ({"a": (1, 5), 0: (1, 5)}, "two shapes for the input 'a'"),
        ({"a": (5,)}, r"put the batch first: \(1, 5\)"),
        ({"a": (1, 0)}, "positive integers"),
        ({"a": (1, 2.5)}, "positive integers"),
        ({"a": (1, 2**40)}, "above qjax's limit"),
        (96, "must be a shape"),
    ],
)
def test_bad_shapes_are_refused(given, message):
    with pytest.raises(QjaxError, match=message):
        resolve(given, ["a", "b"], [(None, None), (None, 3)])


def test_the_second_argument_may_be_the_arithmetic(load):
    assert load(model((1, 2), lambda b, x: b.op("TANH", [x])), "litert").arithmetic == "litert"


def classifier(b, rng, x):
    x = b.op("MAX_POOL_2D", [conv(b, rng, x, 4, stride=(2, 2))])
    x = b.op("AVERAGE_POOL_2D", [x], window=x.shape[1:3])
    return dense(b, rng, b.op("RESHAPE", [x, indices([-1, 4])]), 2)


def segmenter(b, rng, x):
    """Pooled features go back to the size of the map, and the map to that of the picture."""
    y = conv(b, rng, x, 2, stride=(2, 2))
    pooled = b.op("AVERAGE_POOL_2D", [y], window=y.shape[1:3], stride=y.shape[1:3])
    y = b.concat([y, b.op("RESIZE_BILINEAR", [pooled, indices(y.shape[1:3])], align_corners=True)], 3)
    return b.op("RESIZE_BILINEAR", [y, indices(x.shape[1:3])], align_corners=True)


def u_net(b, rng, x):
    y = conv(b, rng, x, 2, stride=(2, 2))
    y = b.op("TRANSPOSE_CONV", [indices(x.shape), kernel(rng, 3, 3, 3, 2), y], stride=(2, 2))
    return b.op("RESIZE_NEAREST_NEIGHBOR", [b.binary("ADD", x, y), indices(2 * np.array(x.shape[1:3]))])


def detector(b, rng, x):
    heads = [conv(b, rng, x, 8, stride=(stride, stride)) for stride in (1, 2)]
    return b.concat([b.reshape(head, (x.shape[0], head.size // 4 // x.shape[0], 4)) for head in heads], 1)


def tokens(b, rng, x):
    """The picture becomes a sequence with heads, and a picture again."""
    _, height, width, _ = x.shape
    y = dense(b, rng, b.reshape(x, (1, height * width, 3)), 8, keep_num_dims=True)
    y = b.reshape(b.op("SOFTMAX", [b.reshape(y, (1, height * width, 2, 4))]), (height * width, 8))
    return b.reshape(y, (1, height, width, 8))


def crops(b, rng, x):
    _, height, width, _ = x.shape
    y = b.slice(x, {1: (1, height - 2), 3: (0, 2)})
    y = b.op("STRIDED_SLICE", [y, indices([0, 0, 1]), indices([1, height - 2, width]), indices([1, 2, 1])])
    return b.slice(y, {2: (width - 2, 1)})


def dilated(b, rng, x):
    extra = -np.array(x.shape[1:3]) % 2
    y = b.op("SPACE_TO_BATCH_ND", [x, indices([2, 2]), indices([[2, 2 + n] for n in extra])])
    y = conv(b, rng, y, 2, padding="VALID")
    return b.op("BATCH_TO_SPACE_ND", [y, indices([2, 2]), indices([[0, n] for n in extra])])


def preprocessed(b, rng, x):
    y = conv(b, rng, b.op("RESIZE_BILINEAR", [x, indices([4, 4])]), 2)
    return dense(b, rng, b.reshape(y, (1, 32)), 2)


def built(layers, shape, signature=None):
    return model(shape, lambda b, x: layers(b, np.random.default_rng(0), x), signature)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        *(
            (layers, (1, 13, 10, 3))
            for layers in (classifier, segmenter, u_net, detector, tokens, crops, dilated, preprocessed)
        ),
        *((layers, (2, 8, 8, 3)) for layers in (classifier, detector)),
        (classifier, (1, 4, 6, 3)),
    ],
)
def test_sizes_that_the_file_spells_out_follow_the_input(rng, load, layers, shape):
    graph, x = load(built(layers, (1, 8, 8, 3)), shape), rng.standard_normal(shape, np.float32)
    expected = litert(built(layers, shape), x)
    assert (graph.inputs[0].shape, graph.outputs[0].shape) == (shape, expected.shape)
    assert_equal(litert(tflite.publish(graph), x), expected)


def spelled_mean(b, rng, x):
    total = b.reshape(b.op("SUM", [x, indices([1, 2])], keep_dims=True), (1, 3))
    return b.binary("MUL", total, 1 / (x.shape[1] * x.shape[2]))


def test_a_mean_that_is_spelled_as_a_sum_stays_a_mean(rng, load):
    x = rng.uniform(0, 1, (1, 12, 10, 3)).astype(np.float32)
    stored = built(spelled_mean, (1, 4, 4, 3))
    assert_close(litert(load(stored, x.shape), x), x.mean((1, 2)))
    total, flat, mean = (node.output for node in stored.nodes)
    tops = {stored.inputs[0]: 1, total: 16, flat: 16, mean: 1}
    integers = {t: Tensor(t.name, t.shape, np.int8, top / 255, -128) for t, top in tops.items()}
    integers[stored.nodes[-1].inputs[1]] = Tensor.constant("factor", [127], np.int8, scale=1 / 16 / 127)
    graph = load(stored.with_tensors(integers), x.shape)
    y = graph.outputs[0].dequantize(litert(graph, graph.inputs[0].quantize(x)))
    np.testing.assert_allclose(y, x.mean((1, 2)), atol=1 / 255)


def flattened(b, rng, x):
    return dense(b, rng, b.reshape(x, (1, x.size)), 2)


def with_positions(b, rng, x):
    return b.binary("ADD", x, kernel(rng, *x.shape))


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        (flattened, (1, 16, 16, 3), "fully_connected  FULLY_CONNECTED: its weights take the 192 features"),
        (with_positions, (1, 9, 9, 3), "add  ADD: .*broadcast"),
        (with_positions, (1, 1, 1, 3), "add  ADD: .*has the size"),
        (classifier, (1, 2, 2, 3), "MAX_POOL_2D: a window that spans"),
        (classifier, (1, 8, 8, 6), "CONV_2D"),
        (lambda b, rng, x: b.slice(x, {1: (3, 2)}), (1, 9, 8, 3), "SLICE: it takes positions 3 to 4 of 8"),
        (lambda b, rng, x: b.gather(x, 1, [0, 2, 4, 6]), (1, 9, 8, 3), "GATHER: it picks 4 of 8"),
        (lambda b, rng, x: b.reshape(x, (1, 2, 4, 8, 3)), (1, 16, 8, 3), "RESHAPE: it turns the shape"),
        (
            lambda b, rng, x: b.reshape(conv(b, rng, x, 2, 8, padding="VALID"), (1, 2)),
            (1, 9, 9, 3),
            "RESHAPE",
        ),
    ],
)
def test_a_refusal_names_the_layer_that_fixes_the_size(load, layers, shape, message):
    with pytest.raises(QjaxError, match=f"cannot load .*{message}.*\n  fix: "):
        load(built(layers, (1, 8, 8, 3)), shape)


def with_shape_arithmetic(b, rng, x):
    y = conv(b, rng, x, 2, stride=(2, 2))
    size = b.slice(b.op("SHAPE", [x], (4,), like=indices(0)), {0: (1, 2)})
    return b.op("RESIZE_BILINEAR", [y, b.op("MUL", [size, indices(3)], (2,))], (1, 3, 3, 2))


def test_open_axes_are_followed_as_in_litert_and_never_taken_for_1(rng, load):
    stored = built(with_shape_arithmetic, (1, 1, 1, 3), (1, -1, -1, 3))
    x, unsized = rng.standard_normal((1, 7, 6, 3), np.float32), load(stored)
    graph, expected = load(stored, {"x": x.shape}), resized_litert(tflite.write(stored), x)
    assert_close(graph(x), expected)
    assert_equal(litert(tflite.publish(graph), x), expected)
    assert qjax.trace(graph).plan.graph.outputs[0].shape == expected.shape
    assert tflite.read(tflite.publish(unsized)).inputs[0].shape_signature == (1, -1, -1, 3)
    uses = [qjax.trace, lambda graph: export.estimate(graph, "ethos-u55-128"), lambda graph: graph(x)]
    for use in (*uses, lambda _: load(stored, (1, 7, None, 3))):
        with pytest.raises(QjaxError, match=r"(?s)open.*input_shapes"):
            use(unsized)


def test_an_integer_file_gives_the_integers_of_litert_resized(rng, load):
    stored = integer_classifier()
    stored = stored.replace(nodes=stored.nodes[:2], outputs=stored.nodes[1].outputs)
    stored = stored.with_tensors({t: dataclasses.replace(t, offset=0) for t in stored.inputs})
    graph = load(stored, (1, 6, 5, 3), "litert")
    (x,) = random_inputs(rng, graph, 1)
    assert_equal(graph(x), resized_litert(tflite.write(stored), x))
    assert graph.inputs[0].offset is None


@pytest.mark.parametrize(
    "make",
    [
        lambda rng, length: forms.composite(rng, length),
        lambda rng, length: forms.lstm(rng, steps=length, hybrid=True),
        lambda rng, length: forms.rnn(rng, length),
        lambda rng, length: forms.keras_loop(rng, length),
        lambda rng, length: forms.keras_loop(rng, length, updates=True, last=True),
        lambda rng, length: forms.keras_loop(rng, length, open_length=True),
    ],
)
def test_a_sequence_of_another_length(rng, load, make):
    stored, longer = (make(np.random.default_rng(0), length) for length in (5, 7))
    graph, (x,) = load(stored, longer.inputs[0].shape), random_inputs(rng, longer, 1)
    expected = litert(longer, x)
    assert graph.outputs[0].shape == expected.shape
    assert_close(litert(tflite.publish(graph), x), expected)


def test_a_compiled_file_takes_only_its_own_shape(zoo):
    path = zoo("tflm_person_detect_vela")
    assert tflite.file_of(export.load(path, (1, 96, 96, 1))) == path.read_bytes()
    with pytest.raises(QjaxError, match="Vela has compiled it"):
        export.load(path, (1, 64, 64, 1))


@slow
@pytest.mark.parametrize(
    ("name", "shape", "result"),
    [
        ("mlperf_vww_mobilenetv1_int8", (1, 128, 160, 3), (1, 2)),
        ("coral_mobilenetv1_025_128_uint8", (1, 96, 96, 3), (1, 1001)),
        ("coral_deeplabv3_dm05_uint8", (1, 129, 97, 3), (1, 129, 97)),
    ],
)
def test_third_party_models(rng, zoo, name, shape, result):
    graph = export.load(zoo(name), shape)
    assert (
        litert(tflite.publish(graph), *random_inputs(rng, graph, 1)).shape == graph.outputs[0].shape == result
    )
