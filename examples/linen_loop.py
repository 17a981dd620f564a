"""A Flax Linen model with BatchNorm, trained from scratch on the NPU's integers in a loop of your own."""

import flax.linen as nn
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import qjax
from qjax import export, training


class Cnn(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.Conv(16, (3, 3), strides=2, use_bias=False)(x)
        x = nn.relu(nn.BatchNorm(use_running_average=not train)(x))
        return nn.Dense(10)(x.reshape(len(x), -1))


digits = load_digits()
x, y = (digits.images[..., None] / 16).astype(np.float32), digits.target
module = Cnn()
variables = module.init(jax.random.key(0), x[:1])

net = qjax.trace(module.apply, x[:1], params=variables)
print(net)
params, stats = training.calibrate(net, [x[:256]]), net.stats
optimizer = optax.adamw(3e-3)
optimizer_state = optimizer.init(params)


def loss(params, stats, key, x, y):
    logits, stats = net.train_apply(params, stats, key, x)
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), stats


@jax.jit
def step(params, stats, optimizer_state, key, x, y):
    gradients, stats = jax.grad(loss, has_aux=True)(params, stats, key, x, y)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
    return optax.apply_updates(params, updates), stats, optimizer_state


rng = np.random.default_rng(0)
for key in jax.random.split(jax.random.key(1), 600):
    chosen = rng.integers(0, 1500, 64)
    params, stats, optimizer_state = step(params, stats, optimizer_state, key, x[chosen], y[chosen])

graph = net.with_stats(stats).freeze(params)
export.save(graph, "linen.tflite")
scores = graph(graph.inputs[0].quantize(x[1500:]))
accuracy = np.mean(scores.argmax(axis=1) == y[1500:])
print(f"accuracy of the integer graph: {accuracy:.1%}")
