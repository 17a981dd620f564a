"""Takes random float models to compiled files, and runs each file on the emulator against TFLM.

    python benchmarks/compiled_files.py results.jsonl --first 100000 --count 3000 [--family u85]

Each result is appended to the log as it comes, and seeds that the log already has are not run again. Scales are
drawn at random, unless `--calibrate` is given, which takes twice as long.
"""

import argparse
import collections
import contextlib
import functools
import gc
import io
import json
import os
import signal
import sys
import tempfile
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

# Each program runs once, so optimising it would cost more than it saves.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from ethosu.vela.vela import main as vela_main

from qjax.export.ethos_u import vela
from support.random_models import FAMILIES, trial

SEEDS_PER_PROCESS = 100
"""JAX keeps what it has compiled."""


start_vela = vela._run


def fork_vela(arguments: list[str], folder: Path, accelerator: str, time_limit: float) -> str:
    """Starting Python costs more than compiling a small model. A failure is repeated the usual way, for its words."""
    with warnings.catch_warnings(action="ignore"):  # JAX warns of any fork, and the child does not use it
        child = os.fork()
    if not child:
        try:
            signal.alarm(int(time_limit))
            os.chdir(folder)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os._exit(vela_main(arguments))
        finally:
            os._exit(1)
    return start_vela(arguments, folder, accelerator, time_limit) if os.waitpid(child, 0)[1] else ""


def prepare_process() -> None:
    vela._run = fork_vela
    # The oracle is TFLM on the integer graph, so `trace` need not compare that graph with the float model.
    sys.modules["qjax.frontend.recognise"].verify = lambda *_: None
    gc.freeze()  # Searching JAX's objects for garbage would take a fifth of the time.
    gc.set_threshold(100_000)


def run(calibrate: bool, family: str, seed: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        try:
            return trial(seed, Path(folder, "model.tflite"), calibrate, family)
        except Exception:
            return {"seed": seed, "outcome": "error", "message": traceback.format_exc()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--calibrate", action="store_true")
    parser.add_argument("--family", choices=FAMILIES, default="u55", help="u55 includes the U65")
    options = parser.parse_args()
    options.log.touch()
    results = [json.loads(line) for line in options.log.read_text().splitlines()]
    seeds = set(range(options.first, options.first + options.count)) - {each["seed"] for each in results}
    # A pool with `max_tasks_per_child` can hang when its process retires, so each group gets a new pool.
    remaining, size = sorted(seeds), SEEDS_PER_PROCESS * options.processes
    run_seed = functools.partial(run, options.calibrate, options.family)
    for start in range(0, len(remaining), size):
        with ProcessPoolExecutor(options.processes, get_context("spawn"), prepare_process) as pool:
            for result in pool.map(run_seed, remaining[start : start + size]):
                results.append(result)
                with options.log.open("a") as log:
                    print(json.dumps(result), file=log)
    for key in ("outcome", "verdict", "runtime"):
        print(f"{key}: {dict(collections.Counter(each[key] for each in results if key in each))}")
    print(f"repaired: {sum(bool(each.get('repairs')) for each in results)}")
    print(f"not exact: {[each['seed'] for each in results if each['outcome'] != 'exact']}")


if __name__ == "__main__":
    main()
