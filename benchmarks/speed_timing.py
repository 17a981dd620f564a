"""Times contenders in turns, so that a busy machine slows them alike, and prints their ratios."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

ROUNDS = 7
TURN_SECONDS = 0.08


def in_turns(contenders: Mapping[str, Callable[[], object]], rounds: int = ROUNDS) -> dict[str, np.ndarray]:
    """For each contender, its median seconds in each round."""
    for function in contenders.values():
        function()
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(0.02)  # The last contender's threads may still be spinning.
            calls = [time.perf_counter()]
            while calls[-1] - calls[0] < TURN_SECONDS:
                function()
                calls.append(time.perf_counter())
            seconds[name].append(float(np.median(np.diff(calls))))
    return {name: np.array(values) for name, values in seconds.items()}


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
