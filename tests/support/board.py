"""TFLM with CMSIS-NN's portable kernels, built for this PC. docs/formats.md says how to build it."""

import os
import shlex
import subprocess

import pytest

MAIN = """
#include <stdio.h>
#include "model.h"
alignas(MODEL_ALIGNMENT) static uint8_t arena[MODEL_ARENA_SIZE];
int main() {
  for (int call = 0; call < 2; ++call) {
    const char* failure = model_self_test(arena, sizeof arena);
    if (failure) return puts(failure), 1;
  }
}
"""


def self_test(folder, main=MAIN):
    """Builds the files of `folder/model.cc`, and gives what the compiler or the self-test complains of."""
    if "QJAX_TFLM_FLAGS" not in os.environ:
        pytest.skip("QJAX_TFLM_FLAGS does not name a build of TFLM: see docs/formats.md")
    (folder / "main.cc").write_text(main + '#include "model.cc"\n#include "model_self_test.cc"\n')
    flags = shlex.split(os.environ["QJAX_TFLM_FLAGS"])
    for command in (["g++", "-std=c++17", "-fno-rtti", "main.cc", *flags, "-o", "main"], ["./main"]):
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            return (done.stdout + done.stderr).strip() or f"status {done.returncode}"
    return None
