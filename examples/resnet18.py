"""Quantize an ImageNet ResNet-18 for the Ethos-U65, from a folder of your own images.

    pip install huggingface_hub safetensors pillow
    python examples/resnet18.py PHOTOS [--output resnet18.tflite] [--weights int4]

Every other image calibrates, and the rest measure how often the integers agree with the float model.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import qjax
from qjax import export, training

MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def conv(inputs, outputs, size, stride, rngs):
    # PyTorch pads both sides alike, which "SAME" does not at stride 2.
    return nnx.Conv(inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs)


class Block(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride, rngs), nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3, 1, rngs), nnx.BatchNorm(outputs, rngs=rngs)
        shortcut = [conv(inputs, outputs, 1, stride, rngs), nnx.BatchNorm(outputs, rngs=rngs)]
        self.downsample = nnx.List(shortcut if stride > 1 else [])

    def __call__(self, x):
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    def __init__(self, rngs):
        def stage(inputs, outputs, stride):
            return nnx.List([Block(inputs, outputs, stride, rngs), Block(outputs, outputs, 1, rngs)])

        self.conv1, self.bn1 = conv(3, 64, 7, 2, rngs), nnx.BatchNorm(64, rngs=rngs)
        self.layer1, self.layer2 = stage(64, 64, 1), stage(64, 128, 2)
        self.layer3, self.layer4 = stage(128, 256, 2), stage(256, 512, 2)
        self.fc = nnx.Linear(512, 1000, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.bn1(self.conv1(x))), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean(axis=(1, 2)))


def pretrained():
    tensors = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    names = {
        "kernel": "weight",
        "scale": "weight",
        "bias": "bias",
        "mean": "running_mean",
        "var": "running_var",
    }
    model = nnx.eval_shape(lambda: ResNet18(nnx.Rngs(0)))
    for (*layer, name), variable in nnx.to_flat_state(nnx.state(model)):
        value = tensors[".".join([*map(str, layer), names[name]])]
        variable.set_value(value.transpose(2, 3, 1, 0) if value.ndim == 4 else value.T)
    model.eval()
    return model


def load(path):
    """A batch of one: the central 224 pixels, once the shorter side is 236."""
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    image = ImageOps.fit(image, (236, 236), Image.Resampling.BICUBIC).crop((6, 6, 230, 230))
    return (np.asarray(image, np.float32)[None] / 255 - MEAN) / STD


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--output", default="resnet18.tflite")
    parser.add_argument("--weights", default="int8")
    options = parser.parse_args()
    paths = sorted(
        p for p in options.photos.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")
    )
    if len(paths) < 2:
        parser.error(f"{options.photos} has {len(paths)} JPEG, PNG or WebP images, and at least 2 are needed")
    calibration, held_out = paths[::2], paths[1::2]

    model = pretrained()
    net = qjax.trace(model, load(paths[0]), target="ethos-u65-512", weights=options.weights)
    graph = net.freeze(training.calibrate(net, map(load, calibration)))
    export.save(graph, options.output)
    layers = export.estimate(options.output, net.target).layers
    print(qjax.check(graph))
    print(
        f"{options.output}: Vela puts {sum(layer.on_npu for layer in layers)} of {len(layers)} operators on the NPU"
    )

    in_float, in_integers = nnx.jit(ResNet18.__call__), jax.jit(graph)
    agreeing = sum(
        int(np.argmax(in_float(model, x)) == np.argmax(in_integers(graph.inputs[0].quantize(x))))
        for x in map(load, held_out)
    )
    print(
        f"top-1 agrees with float on {agreeing} of {len(held_out)} images; {len(calibration)} others calibrated"
    )


if __name__ == "__main__":
    main()
