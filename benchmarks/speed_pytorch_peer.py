"""PyTorch's side of speed_pytorch.py. It needs torch and numpy, and neither JAX nor qjax.

Its arguments are a model, "float" or "quantized", and a batch size. It prints the seconds to the end of its
first step. Then, for each line that it reads, it takes a turn and prints the seconds of a step.
"""

import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from speed_timing import CORES, turn
from torch import nn
from torch.ao.nn.intrinsic.qat import freeze_bn_stats
from torch.ao.quantization import get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx


def block(inputs: int, outputs: int, size: int | tuple[int, int], **options: Any) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, bias=False, **options), nn.BatchNorm2d(outputs)]


def head(inputs: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)]


def ds_cnn() -> nn.Module:
    layers = [*block(1, 64, (10, 4), stride=2, padding=(5, 1)), nn.ReLU()]
    for _ in range(4):
        layers += [*block(64, 64, 3, padding=1, groups=64), nn.ReLU(), *block(64, 64, 1), nn.ReLU()]
    return nn.Sequential(*layers, *head(64, 12))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        first = block(inputs, outputs, 3, stride=stride, padding=1)
        self.body = nn.Sequential(*first, nn.ReLU(), *block(outputs, outputs, 3, padding=1))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.relu(self.body(x) + self.shortcut(x))


def resnet_8() -> nn.Module:
    blocks = (Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2))
    return nn.Sequential(*block(3, 16, 3, padding=1), nn.ReLU(), *blocks, *head(64, 10))


def dense() -> nn.Module:
    layers = [layer for _ in range(8) for layer in (nn.Linear(128, 128), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(128, 10))


# With the shape of a sample. They mirror those of speed_models.py.
MODELS = {
    "DS-CNN": (ds_cnn, (1, 49, 10)),
    "ResNet-8": (resnet_8, (3, 32, 32)),
    "Eight dense layers": (dense, (128,)),
}


def step_of(model: nn.Module, x: torch.Tensor, quantized: bool) -> Callable[[], None]:
    """The value and gradient of a cross-entropy, with BatchNorm frozen."""
    if quantized:
        model = prepare_qat_fx(model.train(), get_default_qat_qconfig_mapping(), (x,))
        model.apply(freeze_bn_stats)
    else:
        model.eval()
    if x.ndim == 4:
        model, x = model.to(memory_format=torch.channels_last), x.to(memory_format=torch.channels_last)
    labels = torch.randint(10, (len(x),))

    def step() -> None:
        model.zero_grad()
        nn.functional.cross_entropy(model(x), labels).backward()

    return step


def main(name: str, mode: str, batch: str) -> None:
    warnings.simplefilter("ignore")  # FX quantization announces its successor on every use.
    torch.set_num_threads(CORES)
    # What is paid once whatever the model is left out, as it is for JAX.
    tiny = nn.Sequential(*block(2, 4, 1), *head(4, 10))
    step_of(tiny, torch.randn(2, 2, 3, 3), mode == "quantized")()

    build, shape = MODELS[name]
    model, x = build(), torch.randn(int(batch), *shape)
    start = time.perf_counter()
    step = step_of(model, x, mode == "quantized")
    step()
    print(time.perf_counter() - start, flush=True)
    for _ in sys.stdin:
        print(turn(step), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
