"""From a pretrained image model and a folder of pictures to verified C files for a board.

    python examples/transfer.py mobilenet.tflite flowers/ flowers.cc --range -1 1 --size 96

The folder has a subfolder for each class. A fifth of the pictures is held out for the score.
"""

import argparse

import numpy as np
import optax

import qjax
from qjax import export, training
from qjax.data import read_images

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
for name in ("model", "folder", "output"):
    parser.add_argument(name)
parser.add_argument("--range", type=float, nargs=2, required=True, help="what black and white are to it")
parser.add_argument("--layer", help="the last one to keep; by default the one before the old head")
parser.add_argument("--size", type=int, help="another height and width than the model's own")
parser.add_argument("--target", default="ethos-u55-128")
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

graph = export.load(args.model)
if args.size:
    graph = export.load(args.model, input_shapes=[(1, args.size, args.size, graph.inputs[0].shape[3])])
old_head = [node for node in graph.nodes if node.operator.weights][-1]
graph = graph.cut(args.layer or old_head.inputs[0])
backbone, (_, height, width, channels) = qjax.trace(graph), graph.inputs[0].shape
pixels, y, classes = read_images(args.folder, (height, width), channels)
x = pixels * np.float32((args.range[1] - args.range[0]) / 255) + np.float32(args.range[0])
rng = np.random.default_rng(0)
held_out, rows = np.split(rng.permutation(len(x)), [len(x) // 5])


def model(params, x):
    features = backbone.apply_float({"model": params["backbone"]}, x)
    return features.mean(tuple(range(1, features.ndim - 1))) @ params["head"]["w"] + params["head"]["b"]


def loss(params, x, y):
    return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), y).mean()


head = {"w": np.zeros((graph.outputs[0].shape[-1], len(classes)), "f"), "b": np.zeros(len(classes), "f")}
start = {"backbone": backbone.params["model"], "head": head}
net = qjax.trace(model, x[:1], params=start, target=args.target)
params = training.calibrate(net, [x[rows[:256]]])
batches = ((x[batch], y[batch]) for batch in rng.choice(rows, (args.steps, 32)))
params = training.fit(params, loss, batches, optax.adam(1e-2), args.steps, frozen="backbone")

print(training.evaluate(net, params, [x[held_out]], y[held_out]), "\nclasses:", ", ".join(classes))
graph = net.freeze(params)
export.compile(graph, args.output, test_inputs=graph.inputs[0].quantize(x[held_out[:2]]))
