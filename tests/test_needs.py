"""A missing oracle skips its tests on a user's machine, and fails them in CI."""

import sys

import pytest

from support import oracles


@pytest.mark.parametrize(("ci", "outcome"), [(False, pytest.skip.Exception), (True, pytest.fail.Exception)])
def test_without_tflm(monkeypatch, ci, outcome):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    monkeypatch.setenv("CI", "true")
    if not ci:
        monkeypatch.delenv("CI")
    # Catch both, or a wrong skip would skip this test too.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="tflite-micro") as caught:
        oracles.tflm(b"")
    assert caught.type is outcome
