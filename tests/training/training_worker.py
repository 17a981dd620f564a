"""A training run in a process of its own: `kill FOLDER`, or `host FOLDER INDEX PORT`."""

import os
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import optax

STEPS = 12


def run(data, **options):
    from training_cases import classifier

    from qjax import training

    _, params, loss = classifier()
    return training.fit(params, loss, data, optax.sgd(0.05, momentum=0.9), **{"steps": STEPS, **options})


def killed_at(step, batches):
    for index, batch in enumerate(batches):
        if index == step:
            os.kill(os.getpid(), signal.SIGKILL)
        yield batch


def main(mode, folder, index="0", port="0"):
    host, folder = int(index), Path(folder)
    if mode == "host":
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(address, 2, host, coordinator_bind_address=address)
    from training_cases import labelled

    if mode == "kill":
        run(killed_at(7, labelled()), checkpoint=folder, every=5)
    for steps in (5, STEPS):
        halves = (tuple(np.split(part, 2)[host] for part in batch) for batch in labelled())
        params = run(halves, steps=steps, checkpoint=folder / "checkpoints")
    np.savez(folder / f"host{host}.npz", *jax.tree.leaves(params))


if __name__ == "__main__":
    main(*sys.argv[1:])
