"""Whose turn it is to learn, and how frames are admitted meanwhile."""

import threading
from types import SimpleNamespace

import pytest

from tests.helpers.videos import wait_until
from vda.video import admission, learning_scheduler
from vda.video.admission import AdmissionGate
from vda.video.learning_scheduler import MAX_TURN_ROUNDS, TurnQueue


class FakeCamera:
    """A camera that has a clip whenever it collects frames, and whose rounds take one step."""

    def __init__(self, camera_id, drift=0.0, is_training=False, is_alive=True):
        self.camera_id, self.unvalidated_drift, self.is_training = camera_id, drift, is_training
        self.last_usable_time = float("inf" if is_alive else "-inf")
        self.is_paused = self.is_round_active = self.has_work = False
        self.round_count, self.options = 0, SimpleNamespace(shared_model=False)

    def set_collecting(self, is_collecting):
        self.has_work = is_collecting


def run_rounds(cameras, count, turns=None, start_time=0):
    """Return the id of the camera of each round."""
    turns, host, order = turns or TurnQueue(), SimpleNamespace(suspend=lambda _: None), []
    for now in range(start_time, start_time + count):
        camera = turns.select_camera(cameras, host, now)
        assert sum(row.has_work for row in cameras) <= learning_scheduler.MAX_ACTIVE_CAMERAS
        camera.round_count, camera.unvalidated_drift = camera.round_count + 1, 0
        order.append(camera.camera_id)
    return order


def test_most_drifted_camera_learns_first_and_none_starves():
    cameras = [FakeCamera(index, drift) for index, drift in enumerate([0, 0.3, 2, 0, 1.2])]
    order = run_rounds(cameras, 10)
    assert order[:3] == [2, 4, 1] and set(order[3:5]) == {0, 3}


def test_dead_and_paused_cameras_get_no_turn():
    cameras = [FakeCamera(0, 3, is_alive=False), *map(FakeCamera, [1, 2, 3, 4])]
    cameras[1].is_paused = True
    assert set(run_rounds(cameras, 12)) == {2, 3, 4}


def test_training_keeps_its_turn_until_another_camera_drifts():
    cameras, turns = [FakeCamera(index, is_training=True) for index in range(4)], TurnQueue()
    assert set(run_rounds(cameras, 4, turns)) == {0, 1}
    cameras[3].unvalidated_drift = 1.5
    assert run_rounds(cameras, 1, turns, start_time=4) == [3]
    assert set(run_rounds(cameras, 4 * MAX_TURN_ROUNDS, turns, start_time=5)) == {0, 1, 2, 3}


def test_gate_admits_in_order_of_arrival():
    gate, order, threads = AdmissionGate(), [], []

    def take_turn(index):
        with gate.admit():
            order.append(index)

    with gate.admit():
        for index in range(5):
            threads.append(threading.Thread(target=take_turn, args=[index]))
            threads[-1].start()
            wait_until(lambda: len(gate._waiters) == len(threads))
    take_turn(5)  # a camera that returns at once goes to the end
    assert order == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(("idle_seconds", "expected_delay"), [(0, 1 / 3), (1, 0)])
def test_reservation_delays_only_a_saturated_gate(idle_seconds, expected_delay, monkeypatch):
    clock = SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)
    clock.sleep = lambda seconds: setattr(clock, "seconds", clock.seconds + seconds)
    monkeypatch.setattr(admission, "time", clock)
    gate = AdmissionGate()
    gate.reserved_fraction = 0.25
    for _ in range(20):
        clock.sleep(idle_seconds)
        arrival_time = clock.seconds
        with gate.admit():
            delay = clock.seconds - arrival_time
            clock.sleep(1)
    assert delay == pytest.approx(expected_delay)
