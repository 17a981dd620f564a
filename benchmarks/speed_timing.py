"""Times contenders in turns, so that a busy machine slows them alike, and prints their ratios."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
ROUNDS = 7
TURN_SECONDS = 0.08


def turn(function: Callable[[], object]) -> float:
    """The median seconds of the calls that fit in a turn, or those of one longer call."""
    calls = [time.perf_counter()]
    while calls[-1] - calls[0] < TURN_SECONDS:
        function()
        calls.append(time.perf_counter())
    return float(np.median(np.diff(calls)))


def alternate(turns: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, np.ndarray]:
    """For each contender, the seconds that it reports for its turn in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, take_turn in turns.items():
            time.sleep(0.02)  # The last contender's threads may still be spinning.
            seconds[name].append(take_turn())
    return {name: np.array(values) for name, values in seconds.items()}


def in_turns(contenders: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, np.ndarray]:
    """For each contender, its median seconds in each round, after one call that is not timed."""
    for function in contenders.values():
        function()
    return alternate({name: functools.partial(turn, call) for name, call in contenders.items()}, rounds)


def spread(ratios: np.ndarray) -> str:
    """The median of the rounds, and their range."""
    return f"{np.median(ratios):.2f} ({np.min(ratios):.2f} to {np.max(ratios):.2f})"


def milliseconds(seconds: np.ndarray) -> str:
    return f"{np.median(seconds) * 1e3:.3g}" if np.median(seconds) < 1 else f"{np.median(seconds) * 1e3:.0f}"


def geometric_mean(ratios: Sequence[np.ndarray]) -> np.ndarray:
    """Over the models, for each round."""
    return np.exp(np.log(ratios).mean(axis=0))


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
