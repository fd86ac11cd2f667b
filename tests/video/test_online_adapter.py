"""`vda.OnlineAdapter` in a caller's own loop."""

import time

import numpy as np
import psutil
import pytest

import vda
from tests.helpers.cameras import (
    DAY,
    LOW_CONTRAST_SCENE,
    NIGHT,
    read_images,
    render_dark_box,
    render_phases,
)
from vda.video.adapter_state import AdapterState, Transition, get_next_state
from vda.video.learner_pool import LearnerPool
from vda.video.recipe import Recipe

HIGH_EFFORT = Recipe(effort=100)  # each round ends within the frame that starts it


def run_steps(adapter, images):
    return [adapter.step(image, adapter.frame_number / 8) for image in images]


def list_events(adapter):
    return [event["what"] for event in adapter.events]


@pytest.fixture
def adapter(contrast_sensitive_model):
    """An adapter that has validated a model by day."""
    with vda.OnlineAdapter(contrast_sensitive_model, frame_rate=8, recipe=HIGH_EFFORT) as adapter:
        run_steps(adapter, render_phases(DAY))
        assert adapter.is_adapted
        yield adapter


def test_steps_give_the_tracks_of_stream_from_a_reused_buffer(trained_run, hazy_video, tmp_path):
    metrics = vda.stream(trained_run, hazy_video, tmp_path, frames=range(1, 141))
    images, rows = read_images(hazy_video)[:140], []
    buffer = np.empty_like(images[0])
    with vda.OnlineAdapter(trained_run, frame_rate=8) as adapter:
        for index, image in enumerate(images):
            buffer[:] = image
            boxes, _, _, ids, _ = adapter.step(buffer, index / 8)
            rows += [[index + 1, *row] for row in zip(ids, boxes[:, 0] + 1, strict=True)]
        assert adapter.is_adapted and adapter.events == metrics["events"]
    expected = np.loadtxt(tmp_path / "tracks.txt", delimiter=",")[:, :3]
    np.testing.assert_allclose([row for row in rows if row[1] > 0], expected, atol=0.006)


def test_adaptation_is_not_selected_on_empty_scene(stub_model, disable_training):
    with vda.OnlineAdapter(stub_model, recipe=HIGH_EFFORT) as adapter:
        for number in range(1, 210):
            adapter.step(LOW_CONTRAST_SCENE if number <= 105 else render_dark_box(number // 4), 0)
    assert adapter.events[0]["frame"] > 105 and "contrast" in adapter.events[0]["what"]


def test_returning_appearance_gets_its_model_without_the_learner(adapter, monkeypatch):
    day = adapter.model.preprocessing
    run_steps(adapter, render_phases(NIGHT, NIGHT))
    assert "reverted to the original model" in list_events(adapter)
    assert adapter.is_adapted and adapter.model.preprocessing != day

    monkeypatch.setattr(LearnerPool, "run_step", None)
    adapter.pause()
    results = run_steps(adapter, render_phases(DAY)[:20])
    assert adapter.model.preprocessing == day and len(results[-1].boxes) == 1
    assert adapter.model.model is adapter.selector.original.model  # the weights are equal


def test_rolled_back_model_never_returns(adapter, tmp_path):
    name = adapter.selector.serving_entry.name
    adapter.roll_back()
    results = run_steps(adapter, render_phases(DAY, NIGHT, DAY))
    assert not adapter.is_adapted and not any(len(result.boxes) for result in results)

    adapter.save(tmp_path)
    with vda.OnlineAdapter.resume(tmp_path) as resumed:
        run_steps(resumed, render_phases(DAY))
        assert not resumed.is_adapted  # it is still paused
        resumed.pause(False)
        run_steps(resumed, render_phases(DAY))
        assert resumed.is_adapted and resumed.selector.serving_entry.name != name


def test_resume_continues_models_and_tracks(adapter, tmp_path):
    adapter.save(tmp_path)
    run_steps(adapter, render_phases(NIGHT, NIGHT)[:-10])
    adapter.save(tmp_path)
    assert vda.load_detector(tmp_path).preprocessing == adapter.model.preprocessing
    images = render_phases(NIGHT)[-10:]
    with vda.OnlineAdapter.resume(tmp_path) as resumed:
        assert resumed.selector.models.entries == adapter.selector.models.entries
        actual, expected = run_steps(resumed, images), run_steps(adapter, images)
        assert [row.ids.tolist() for row in actual] == [row.ids.tolist() for row in expected]
        assert actual[-1].ids[0] > 0
        resumed.save(tmp_path)


def test_detector_object_is_saved_and_another_run_is_protected(stub_model, tmp_path):
    with vda.OnlineAdapter(vda.load_detector(stub_model)) as first:
        first.save(tmp_path)
    with vda.OnlineAdapter(stub_model) as second:
        with pytest.raises(vda.UserError, match="already holds a run"):
            second.save(tmp_path)
        with vda.OnlineAdapter.resume(tmp_path) as resumed:
            assert resumed.step(render_dark_box(1), 0).classes == ("car",)
        second.save(tmp_path, overwrite=True)
    with pytest.raises(vda.UserError, match="closed"):
        second.step(render_dark_box(1))
    with pytest.raises(vda.UserError, match=r"progress\.json: cannot resume"):
        vda.OnlineAdapter.resume(tmp_path / "missing")


def test_ignored_region_and_min_score_filter_detections(stub_model):
    regions = [[(0, 0), (40, 0), (40, 48), (0, 48)]]
    with vda.OnlineAdapter(
        stub_model, adapt=False, ignored_regions=regions, min_score=0.7
    ) as adapter:
        results = run_steps(adapter, map(render_dark_box, [5, 30, 31]))
    # The second box is under min_score, and its track is not confirmed before the third.
    assert [len(result.boxes) for result in results] == [0, 0, 1]


def test_live_learning_survives_the_death_of_its_process(
    trained_run, hazy_video, monkeypatch, caplog
):
    monkeypatch.setattr("vda.video.learning_scheduler.MIN_RETRY_SECONDS", 0)
    monkeypatch.setattr(LearnerPool, "run_step", None)  # this process must not learn
    images, deadline = read_images(hazy_video), time.monotonic() + 300
    with vda.OnlineAdapter(
        trained_run, live=True, frame_rate=8, recipe=Recipe(effort=2)
    ) as adapter:
        run_steps(adapter, images[:1])
        [child] = list_learner_processes()
        child.kill()
        while not adapter.is_adapted:
            assert time.monotonic() < deadline
            run_steps(adapter, [images[adapter.frame_number % len(images)]])
            time.sleep(0.05)
        assert "learning failed: its process exited" in caplog.text
        assert "time" in adapter.events[-1]
    assert not list_learner_processes()


def list_learner_processes():
    children = psutil.Process().children()
    return [
        child
        for child in children
        if child.status() != psutil.STATUS_ZOMBIE and "vda-learner-" in child.cmdline()[-1]
    ]


def test_rollback_requires_adapted_model():
    state = get_next_state(AdapterState.ADAPTED_REVALIDATING, Transition.ROLL_BACK)
    assert state is AdapterState.ORIGINAL_REVALIDATING
    with pytest.raises(ValueError, match="ROLL_BACK is not allowed in state ORIGINAL"):
        get_next_state(state, Transition.ROLL_BACK)
