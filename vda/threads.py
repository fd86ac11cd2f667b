"""Processing many small files in parallel."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

ITEMS_PER_TASK = 64  # a thread pool's overhead for one task exceeds the time to read a small image


def map_in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Return `function` of each item, in order. It helps only if `function` releases the GIL."""
    tasks = [
        items[start : start + ITEMS_PER_TASK] for start in range(0, len(items), ITEMS_PER_TASK)
    ]
    with ThreadPoolExecutor() as pool:
        return list(chain.from_iterable(pool.map(lambda task: [*map(function, task)], tasks)))
