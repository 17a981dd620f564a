"""Trains a keyword model on clips, and runs it on a stream of single frames with the same integers.

The spectrograms are synthetic: the keyword is a rising tone, and a falling one is any other word.
"""

import jax
import numpy as np
import optax
from flax import nnx

import qjax
from qjax import export, training

CLIP, BANDS, WORD = 30, 24, 12
rng = np.random.default_rng(0)


def recording(length, words):
    """Noise, with a word at each of some frames: `{start: is_keyword}`."""
    x = rng.normal(0, 0.3, (length, BANDS, 1)).astype(np.float32)
    for start, is_keyword in words.items():
        tone = rng.integers(BANDS - WORD) + np.arange(WORD)
        x[start + np.arange(WORD), tone if is_keyword else tone[::-1]] += 2
    return x


labels = rng.integers(0, 2, 1024)
x = np.stack([recording(CLIP, {rng.integers(CLIP - WORD): label}) for label in labels])

# No layer is padded after the newest frame, as it would be with SAME.
rngs = nnx.Rngs(0)
model = nnx.Sequential(
    nnx.Conv(1, 16, (3, 3), padding="VALID", rngs=rngs),
    nnx.relu,
    nnx.Conv(16, 16, (3, 3), padding="VALID", rngs=rngs),
    nnx.relu,
    nnx.Conv(16, 16, (3, 3), padding="VALID", kernel_dilation=(2, 1), rngs=rngs),
    nnx.relu,
    lambda x: x.max(axis=(1, 2)),
    nnx.Linear(16, 2, rngs=rngs),
)
net = qjax.trace(model, x[:1], target="ethos-u55-128")


def loss(params, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(net.apply(params, x), labels).mean()


batches = [(x[i : i + 32], labels[i : i + 32]) for i in range(0, len(x), 32)]
params = training.fit(training.calibrate(net, [x[:128]]), loss, batches * 3, optax.adam(1e-2))
graph = net.freeze(params)

streaming = qjax.stream(graph)
export.save(streaming, "wake_word.tflite")
export.compile(streaming, "wake_word_vela.tflite")
clip, step = (export.estimate(each, verify=False).cycles for each in (graph, streaming))
print(f"Vela's estimate: {clip:,} cycles for a clip, and {step:,} for a frame")

# One stream, a frame at a time. Before its first frame it has heard silence.
words = {20: False, 70: True, 120: False, 170: True}
signal = graph.inputs[0].quantize(recording(220, words))
frames = signal[:, None, None]  # calls, streams, frames in a call, bands, channels
_, scores = jax.lax.scan(streaming.step, streaming.init_state(), frames)

padded = np.concatenate([graph.inputs[0].quantize(np.zeros((CLIP - 1, BANDS, 1))), signal])
clips = np.stack([padded[start : start + CLIP] for start in range(len(signal))])
assert np.array_equal(scores[:, 0], graph(clips))

spoken = [start for start, is_keyword in words.items() if is_keyword]
heard = [start for start in words if scores[start + WORD + 5, 0].argmax() == 1]
print(f"the keyword was spoken at frames {spoken}, and heard at {heard}")
