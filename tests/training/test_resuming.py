"""Checkpoints, devices and hosts: each must end where one plain run does."""

import functools
import json
import os
import signal
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import training_worker
from training_cases import assert_same, classifier, labelled, listed
from training_worker import run

from qjax import QjaxError, training
from support import needs


@functools.cache
def plain_result():
    return run(labelled())


def assert_close_to_plain(leaves):
    # Devices add their gradients in another order, which moves the last bits.
    for found, wanted in zip(leaves, jax.tree.leaves(plain_result()), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def worker(*arguments, **environment):
    command = [sys.executable, training_worker.__file__, *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, **environment})


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    needs.posix("SIGKILL")
    assert worker("kill", tmp_path).wait(300) == -signal.SIGKILL
    assert listed(tmp_path) == ["qjax_step_5"]
    assert_same(run(labelled(), checkpoint=tmp_path, every=5), plain_result())  # The lock is gone.


def noisy(folder, steps, size=2, optimizer=None, batches=20):
    def loss(params, stats, key, x):
        return jnp.sum(jnp.square(params["a"]["w"] - x * jax.random.normal(key))), stats + 1

    params = {"a": {"w": np.zeros(size, np.float32)}, "empty": np.zeros(0, np.float32)}
    data = ((np.float32(index),) for index in range(batches))
    return training.fit_with_stats(
        params, 0, loss, data, optimizer or optax.adam(0.1), steps, checkpoint=folder
    )


def test_stats_keys_and_data_resume_too_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "mine.txt").write_text("keep")
    for steps in (2, 4, 6):
        noisy(tmp_path, steps)
    assert_same(noisy(tmp_path, 6), noisy(None, 6))
    assert listed(tmp_path) == ["1", "qjax_step_4", "qjax_step_6"]


def test_a_checkpoint_that_does_not_belong_is_refused_and_kept(tmp_path):
    noisy(tmp_path, 3)
    with pytest.raises(QjaxError, match=r"another model: its params\['a'\]\['w'\] has shape \(2,\).*\(3,\)"):
        noisy(tmp_path, 5, size=3)
    with pytest.raises(QjaxError, match="another optimizer"):
        noisy(tmp_path, 5, optimizer=optax.sgd(0.1))
    with pytest.raises(QjaxError, match=r"step 3 .* past `steps`, which is 2"):
        noisy(tmp_path, 2)
    with pytest.raises(QjaxError, match=r"step 3.* only 1 batches"):
        noisy(tmp_path, 5, batches=1)
    contents = tmp_path / "qjax_step_3" / "contents" / "metadata"
    contents.write_text(json.dumps(json.loads(contents.read_text()) | {"format_version": 99}))
    with pytest.raises(QjaxError, match=r"format version 99.*reads versions 1 to 2"):
        noisy(tmp_path, 5)
    contents.write_text("{")
    with pytest.raises(QjaxError, match="cannot be read"):
        noisy(tmp_path, 5)
    with pytest.raises(QjaxError, match="cannot keep checkpoints"):
        noisy(contents, 5)


@pytest.mark.slow
def test_two_devices_give_what_one_does():
    mesh = jax.make_mesh((2,), ("data",))
    params = run(labelled(), devices=mesh)
    assert_close_to_plain(jax.tree.leaves(params))
    classifier()[0].freeze(params)
    with pytest.raises(QjaxError, match=r"33 samples.*2 devices"):
        run(labelled(33), devices=jax.devices()[:2])


@pytest.mark.slow
def test_two_hosts_give_what_one_device_does(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    hosts = [worker("host", tmp_path, index, port, JAX_NUM_CPU_DEVICES="1") for index in range(2)]
    try:
        assert [host.wait(300) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    first, second = (list(np.load(tmp_path / f"host{index}.npz").values()) for index in range(2))
    assert_same(first, second)
    assert_close_to_plain(first)
