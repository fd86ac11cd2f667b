"""The student's training batches: copy-paste, the curriculum, classes and contrast."""

import copy

import numpy as np

from tests.helpers.cameras import (
    BACKGROUND,
    DISTANT_BOX,
    generate_pseudo_labels,
    get_moving_box,
    predict_moving_box,
    render_frame,
)
from tests.helpers.support import same_weights, tiny_detector
from vda.core.boxes import compute_iou_matrix
from vda.data.augmentation.copy_paste import paste_objects_at_source_positions
from vda.data.batches import IGNORE_LABEL, PADDING_LABEL
from vda.engine.device import Runtime
from vda.video import student_batches, student_trainer
from vda.video.background import compute_foreground_fractions
from vda.video.compact import fit_contrast
from vda.video.contrast import ContrastNormalization
from vda.video.recipe import Recipe
from vda.video.student_batches import PseudoLabelBatchSampler, TrainingSet
from vda.video.student_trainer import StudentTrainer


def test_copy_paste_preserves_object_positions():
    frames = list(generate_pseudo_labels(predict_moving_box(), background=BACKGROUND).values())
    composites = [
        paste_objects_at_source_positions(frames[0], frames, np.random.default_rng(seed))
        for seed in range(8)
    ]
    assert max(len(composite.boxes) for composite in composites) > 2 and len(frames[0].boxes) == 1
    np.testing.assert_array_equal(frames[0].image, render_frame(1).picture)
    source_boxes = np.array([get_moving_box(number) for number in range(1, 31)])
    for composite in composites:
        assert (compute_iou_matrix(composite.boxes, source_boxes).max(1) > 0.9).all()
        mask = BACKGROUND.compute_foreground_mask(composite.image)
        assert (compute_foreground_fractions(mask, composite.boxes) > 0.8).all()


def sample_labels(training_set, student, step=0, curriculum_steps=0):
    """Return the set of labels in the batch of `step`."""
    sampler = PseudoLabelBatchSampler(training_set, student, copy_paste=False)
    sampler.curriculum_steps = curriculum_steps
    return set(sampler(step)[1].labels.flatten().tolist()) - {PADDING_LABEL}


def test_curriculum_initially_ignores_low_ranked_tracks():
    predictions = predict_moving_box(extra=(DISTANT_BOX, 0.91), extra_frames=range(10, 14))
    training_set = TrainingSet(["car"], [generate_pseudo_labels(predictions)[12]])
    frame = training_set.frames[0]
    lowest_ranked = TrainingSet(["car"], [frame.select([frame.track_ranks.argmin()])])
    assert sample_labels(lowest_ranked, tiny_detector(), 0, 10) == {IGNORE_LABEL}
    assert 0 in sample_labels(lowest_ranked, tiny_detector(), 10, 10)


def test_labels_are_mapped_to_student_classes_and_others_become_background():
    frame = generate_pseudo_labels(predict_moving_box())[12]
    frame = frame.extend(np.array([DISTANT_BOX], float), np.array([1]))
    training_set = TrainingSet(["person", "bus"], [frame])
    assert sample_labels(training_set, tiny_detector()) - {IGNORE_LABEL} == {1}


def test_batches_mix_labelled_and_pseudo_labelled_frames():
    frame = generate_pseudo_labels(predict_moving_box())[12]
    labelled = frame._replace(labels=frame.labels + 1)
    training_set = TrainingSet(["car", "person"], [frame] * 100, [labelled])
    assert {0, 1} <= sample_labels(training_set, tiny_detector())


def test_augmentation_without_jitter_leaves_low_contrast_images_unchanged(monkeypatch):
    student, inputs = tiny_detector(), []
    frame = generate_pseudo_labels(predict_moving_box())[12]
    frame = frame._replace(image=frame.image // 8 + 150)
    batch = PseudoLabelBatchSampler(TrainingSet(["car"], [frame]), student, False)(3)
    encode = student.encode
    monkeypatch.setattr(student, "encode", lambda images: inputs.append(images) or encode(images))
    monkeypatch.setattr(student_trainer, "PHOTOMETRIC_AUGMENTATION", lambda images: images)
    contrast = ContrastNormalization.from_images([frame.image])
    student_trainer.PseudoLabelObjective(student, 1, contrast)(batch, 0)
    width, height = batch[0].sizes[0].int().tolist()
    difference = (inputs[0].pixels - batch[0].pixels / 255)[..., :height, :width]
    assert contrast and difference.abs().max() < 1e-5


def test_objects_are_pasted_only_within_their_camera():
    frames = list(generate_pseudo_labels(predict_moving_box(), background=BACKGROUND).values())
    people = [frame._replace(labels=frame.labels + 1, camera="other") for frame in frames]
    small = frames[0]._replace(
        image=frames[0].image[::2, ::2].copy(),
        boxes=frames[0].boxes / 2,
        foreground_mask=None,
        camera="small",
    )
    training_set = TrainingSet(["car", "person"], [*frames, *people, *[small] * 10])
    sampler = PseudoLabelBatchSampler(training_set, tiny_detector(), copy_paste=True)
    objects = [row[row >= 0] for step in range(6) for row in sampler(step)[1].labels.numpy()]
    assert {frozenset(row) for row in objects if len(row) > 1} == {frozenset([0]), frozenset([1])}


def test_cameras_share_a_contrast_gain_only_if_it_suits_each():
    frame = generate_pseudo_labels(predict_moving_box())[12]
    hazy = [frame._replace(image=frame.image // 8 + 150)] * 3
    assert fit_contrast([*hazy, hazy[0]._replace(camera="similar")]) == fit_contrast(hazy)
    assert fit_contrast(hazy) and not fit_contrast([*hazy, frame._replace(camera="normal")])
    assert not fit_contrast([*hazy, frame._replace(image=frame.image // 8, camera="dark")])


def test_enlarged_steps_spend_the_same_budget_in_worker_processes(monkeypatch):
    frames = list(generate_pseudo_labels(predict_moving_box(), background=BACKGROUND).values())
    training_set, student = TrainingSet(["car"], frames), tiny_detector()
    monkeypatch.setattr(student_batches, "BATCH_PIXELS", 1)
    monkeypatch.setattr(student_trainer, "MIN_ENLARGED_STEPS", 2)

    def create_trainer(budget):
        model = copy.deepcopy(student)
        return StudentTrainer(model, training_set, budget, 100, Runtime.choose("cpu"), Recipe())

    step_cost = create_trainer(None).step_cost
    small = create_trainer(8.5 * step_cost)._trainer
    monkeypatch.setattr(student_trainer, "get_max_batch_pixels", lambda _: 10**9)
    assert create_trainer(None).step_cost == step_cost  # a stream's steps stay short
    serial = create_trainer(8.5 * step_cost)
    large = serial._trainer
    assert (small.solver.max_iter, large.solver.max_iter) == (8, 2)
    assert len(large.batches(0)[0].pixels) == 4 * len(small.batches(0)[0].pixels)
    assert large.solver.base_lr == 2 * small.solver.base_lr

    monkeypatch.setattr(student_trainer, "_get_worker_count", lambda _: 1)
    parallel = create_trainer(8.5 * step_cost)
    assert serial.fit(None) and parallel.fit(None)
    assert same_weights(serial.ema_model.state_dict(), parallel.ema_model.state_dict())
    assert not same_weights(serial.ema_model.state_dict(), student.state_dict())
