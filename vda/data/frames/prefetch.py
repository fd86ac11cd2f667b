"""Prefetching in a thread, so that reading overlaps with computation and Ctrl-C stays handled."""

import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TypeVar

Item = TypeVar("Item")
# Returns a context whose entry blocks until an item may be processed.
Admission = Callable[[], AbstractContextManager[object]]

MAX_QUEUE_LENGTH = 4
POLL_INTERVAL_SECONDS = 0.2  # Windows delivers Ctrl-C only between waits
# A blocked FFmpeg read cannot be interrupted, so the thread may outlive this until its own timeout.
JOIN_TIMEOUT_SECONDS = 1


def prefetch_in_thread(
    items: Generator[Item, None, None],
    on_drop: Callable[[], None] | None = None,
    stop_event: threading.Event | None = None,
    admit: Admission = nullcontext,
) -> Generator[Item, None, None]:
    """Yield `items`, which a thread produces up to MAX_QUEUE_LENGTH ahead of the consumer.

    Args:
        items: The generator to run. The thread closes it, and its exceptions are re-raised here.
        on_drop: If given, the producer never blocks: a new item replaces an unconsumed one, and
            `on_drop` is called.
        stop_event: An event that is set when the returned generator is closed, on which `items`
            can wait instead of sleeping. Setting it ends the iteration.
        admit: It is entered once an item is ready and before one is taken, and is exited when the
            consumer asks for the next.
    """
    stop_event = stop_event or threading.Event()
    condition = threading.Condition()
    queue: deque[Item] = deque()
    is_finished = False
    producer_error: BaseException | None = None

    def produce_items() -> None:
        nonlocal is_finished, producer_error
        try:
            with closing(items):
                for item in items:
                    with condition:
                        if on_drop and queue:
                            queue.clear()
                            on_drop()
                        queue.append(item)
                        condition.notify()
                        condition.wait_for(
                            lambda: len(queue) < MAX_QUEUE_LENGTH or stop_event.is_set()
                        )
                    if stop_event.is_set():
                        break
        except BaseException as error:
            producer_error = error
        with condition:
            is_finished = True
            condition.notify()

    thread = threading.Thread(target=produce_items, name="vda-frames", daemon=True)
    thread.start()
    try:
        while True:
            with condition:
                while not (queue or is_finished or stop_event.is_set()):
                    condition.wait(POLL_INTERVAL_SECONDS)
                if not queue or stop_event.is_set():
                    break
            with admit():
                with condition:
                    item = queue.popleft()
                    condition.notify()
                yield item
        if producer_error:
            raise producer_error
    finally:
        with condition:
            stop_event.set()
            condition.notify()
        thread.join(JOIN_TIMEOUT_SECONDS)
