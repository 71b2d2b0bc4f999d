"""Timing and tables, shared by the benchmarks."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax


def time_once(thunk: Callable[[], Any]) -> float:
    """Seconds until the result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(thunk())
    return time.perf_counter() - start


def best_times(
    thunks: Mapping[str, Callable[[], Any]], rounds: int = 3, seconds: float = 0.05
) -> dict[str, float]:
    """Each thunk's least time, after a warm-up. They take turns, so that drift hits all alike."""
    for thunk in thunks.values():
        time_once(thunk)
    times: dict[str, list[float]] = {name: [] for name in thunks}
    for _ in range(rounds):
        for name, thunk in thunks.items():
            deadline = time.perf_counter() + seconds
            times[name].append(time_once(thunk))
            while time.perf_counter() < deadline:
                times[name].append(time_once(thunk))
    return {name: min(each) for name, each in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints a Markdown table, each row as soon as it is measured."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        cells = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row)
        print(f"| {' | '.join(cells)} |", flush=True)
