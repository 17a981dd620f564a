"""TFLite_Detection_PostProcess, against both runtimes."""

import jax
import numpy as np
import pytest
from flatbuffers import flexbuffers

from qjax import QjaxError
from qjax.export import tflite
from qjax.graph import Graph, Node, Tensor
from support.graphs import random_inputs, single_operator
from support.oracles import litert, tflm

OP = "TFLite_Detection_PostProcess"
OPTIONS = {
    **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
    **{"max_detections": 12, "max_classes_per_detection": 1, "num_classes": 4},
    **{"nms_score_threshold": 0.5, "nms_iou_threshold": 0.3},
}


def detector(rng, dtype, boxes=80, **options):
    anchors = np.concatenate([rng.uniform(0.2, 0.8, (boxes, 2)), rng.uniform(0.3, 0.6, (boxes, 2))], axis=1)
    formats = [
        (dtype, *part) if dtype == "uint8" else (dtype,) for part in ((0.03, 120), (1 / 256, 0), (1 / 200, 0))
    ]
    stored = Tensor("anchors", anchors.shape, *formats[2])
    operands = [
        Tensor("boxes", (1, boxes, 4), *formats[0]),
        Tensor("scores", (1, boxes, 5), *formats[1]),
        Tensor("anchors", anchors.shape, *formats[2], data=stored.quantize(anchors)),
    ]
    encoded = bytes(flexbuffers.Dumps({**OPTIONS, **options}))
    return single_operator(OP, operands, *[("float32",)] * 4, custom_options=encoded)


def check(rng, graph, oracle, arithmetic, labels=1):
    inputs = random_inputs(rng, graph, 12)
    *ours, counts = jax.jit(graph.replace(arithmetic=arithmetic))(*inputs)
    *theirs, their_counts = oracle(graph, *inputs)
    np.testing.assert_array_equal(counts, their_counts)
    assert counts.max() > 1
    # The runtimes leave the other slots unwritten.
    used = np.arange(ours[0].shape[1]) < labels * their_counts[:, None]
    for actual, expected in zip(map(np.asarray, ours), theirs, strict=True):
        np.testing.assert_array_equal(actual[used], expected[used])
        assert not actual[~used].any()


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize(
    ("dtype", "oracle", "arithmetic"), [("float32", tflm, "tflm"), ("uint8", litert, "litert")]
)
def test_equals_the_runtimes(rng, dtype, oracle, arithmetic, regular):
    options = {"use_regular_nms": regular, "detections_per_class": 4, "nms_score_threshold": 0.9}
    check(rng, detector(rng, dtype, **options), oracle, arithmetic)


def test_several_classes_for_each_box(rng):
    graph = detector(rng, "float32", boxes=8, max_classes_per_detection=2, num_classes=5)
    check(rng, graph, litert, "litert", labels=2)


def test_a_file_may_leave_out_the_shapes_of_the_results(rng):
    graph = detector(rng, "uint8")
    shapeless = graph.with_tensors({t: Tensor(t.name, (), t.dtype) for t in graph.outputs})
    assert [t.shape for t in tflite.read(tflite.write(shapeless)).outputs] == [
        (1, 12, 4),
        (1, 12),
        (1, 12),
        (1,),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [(b"", "lack the number max_detections"), (b"\xff" * 9, "options are damaged")],
)
def test_bad_options_are_named(rng, options, message):
    graph = detector(rng, "float32")
    node = Node(OP, graph.nodes[0].inputs, graph.outputs, {"custom_options": options})
    with pytest.raises(QjaxError, match=message):
        Graph(graph.inputs, graph.outputs, [node]).verify()
