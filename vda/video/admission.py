"""Admission control for live frames: cameras take turns, and leave some time for adaptation."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

# Serving may use all workers for this long before a reservation slows it, so bursts never wait.
MAX_BURST_SECONDS = 2.0
MIN_DELAY_SECONDS = 1e-3


class AdmissionGate:
    """A first-in, first-out semaphore on the frames that are being processed.

    A camera waits for admission before it takes its newest frame. So overload lowers every
    camera's frame rate equally, and does not add latency.

    Args:
        worker_count: The number of admitted frames that keeps the hardware fully busy.

    Attributes:
        capacity: The number of frames that may be admitted at once.
        reserved_fraction: The fraction of the workers' time to leave idle. A token bucket enforces
            it, so it has no effect unless serving would take more than the rest.
    """

    def __init__(self, worker_count: int = 1) -> None:
        self._worker_count = self.capacity = worker_count
        self.reserved_fraction = 0.0
        self._lock = threading.Lock()
        self._waiters: deque[threading.Event] = deque()
        self._admitted_count = 0
        self._credit_seconds, self._update_time = MAX_BURST_SECONDS, time.monotonic()

    @contextmanager
    def admit(self) -> Iterator[None]:
        """Wait for a turn, which lasts until the context is exited."""
        turn = threading.Event()
        with self._lock:
            self._waiters.append(turn)
            self._wake_first_waiter()
        try:
            turn.wait()
            while (delay_seconds := self._compute_delay()) > MIN_DELAY_SECONDS:
                time.sleep(delay_seconds)
        except BaseException:
            self._update_turns(turn, 0)
            raise
        self._update_turns(turn, 1)
        try:
            yield
        finally:
            self._update_turns(None, -1)

    def _update_turns(self, turn: threading.Event | None, admitted_change: int) -> None:
        """Remove `turn` from the waiters, and add `admitted_change` to the admitted count."""
        with self._lock:
            self._update_credit()
            self._admitted_count += admitted_change
            if turn:
                self._waiters.remove(turn)
            self._wake_first_waiter()

    def _wake_first_waiter(self) -> None:
        if self._waiters and self._admitted_count < self.capacity:
            self._waiters[0].set()

    def _compute_delay(self) -> float:
        """Return the idle seconds that would repay the time taken from the reservation."""
        with self._lock:
            self._update_credit()
            return max(0.0, -self._credit_seconds) / (1 - self.reserved_fraction)

    def _update_credit(self) -> None:
        now = time.monotonic()
        utilization = min(1.0, self._admitted_count / self._worker_count)
        income = (now - self._update_time) * (1 - self.reserved_fraction - utilization)
        self._credit_seconds = min(MAX_BURST_SECONDS, self._credit_seconds + income)
        self._update_time = now
