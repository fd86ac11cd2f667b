"""The vectorized Kalman filter and smoother, against filterpy and a Gaussian process."""

import numpy as np
import pytest
from filterpy.kalman import KalmanFilter, batch_filter, rts_smoother

from tests.video.tracking.synthetic import make_box
from vda.video.tracking import kalman, smooth

INITIAL_COVARIANCE = np.diag(np.r_[kalman.MEASUREMENT_VARIANCE, kalman.INITIAL_VELOCITY_VARIANCE])
OBSERVATION_MATRIX = np.eye(4, 8)


def build_dense_model(seconds):
    """Return F and Q, both (8, 8), for a state of four positions and four velocities."""
    transition, noise = kalman.build_motion_model(seconds)
    dense_noise = np.block([[np.diag(entry) for entry in row] for row in noise])
    return np.kron(transition, np.eye(4)), dense_noise


def test_smooth_matches_filterpy_for_irregular_timestamps():
    rng = np.random.default_rng(0)
    seconds = np.cumsum(rng.choice([0.01, 0.04, 0.5, 3], 30))
    measurements = np.c_[50 * seconds, 20 * seconds, np.full((30, 2), 3)]
    measurements += rng.normal(0, 0.1, (30, 4))
    is_observed = np.arange(30) % 4 != 1
    transitions, noises = zip(*map(build_dense_model, np.diff(seconds, append=99)), strict=True)
    means, covariances, _, _ = batch_filter(
        np.r_[measurements[0], np.zeros(4)],
        INITIAL_COVARIANCE,
        [measurements[index] if index and is_observed[index] else None for index in range(30)],
        transitions,
        noises,
        [OBSERVATION_MATRIX] * 30,
        [np.diag(kalman.MEASUREMENT_VARIANCE)] * 30,
        update_first=True,
    )
    expected = kalman.decode_boxes(rts_smoother(means, covariances, transitions, noises)[0][:, :4])
    actual = smooth(
        np.flatnonzero(is_observed),
        kalman.decode_boxes(measurements[is_observed]),
        range(30),
        seconds=seconds[is_observed],
        output_seconds=seconds,
    )
    assert actual == pytest.approx(expected, abs=1e-5)


def test_vectorized_predict_and_update_match_filterpy():
    rng = np.random.default_rng(0)
    states = kalman.initialize_states(rng.normal(size=(3, 4)))
    references = [KalmanFilter(8, 4) for _ in range(3)]
    for reference, position in zip(references, states[kalman.POSITION], strict=True):
        reference.x = np.r_[position, np.zeros(4)]
        reference.H, reference.P = OBSERVATION_MATRIX, INITIAL_COVARIANCE
    for seconds in 0.04, 0.5, 0.1:
        measurements, noise_scales = rng.normal(size=(3, 4)), rng.uniform(1, 4, (3, 1))
        states = kalman.predict_states(states, seconds)
        states = kalman.update_states(states, measurements, noise_scales)
        transition, process_noise = build_dense_model(seconds)
        for index, reference in enumerate(references):
            reference.predict(F=transition, Q=process_noise)
            measurement_noise = np.diag(noise_scales[index] * kalman.MEASUREMENT_VARIANCE)
            reference.update(measurements[index], measurement_noise)
            assert states[:2, index].ravel() == pytest.approx(reference.x)
            covariance_by_coordinate = np.einsum("iaja->ija", reference.P.reshape(2, 4, 2, 4))
            assert states[2:, index] == pytest.approx(covariance_by_coordinate.reshape(4, 4))


def test_smooth_matches_gaussian_process_regression():
    frames, output_frames = np.array([9, 3, 4, 20, 11, 21]), np.array([15, 3, 9, 10, 25])
    first_frame, frame_rate = frames.min(), 10
    lefts = 5.0 * frames + np.random.default_rng(0).normal(0, 3, len(frames))

    def compute_kernel(row_frames, column_frames):
        """Return the prior covariance of x between two sets of frames."""
        s = (row_frames[:, None] - first_frame) / frame_rate
        t = (column_frames - first_frame) / frame_rate
        shared_time = np.minimum(s, t)
        initial = kalman.MEASUREMENT_VARIANCE[0] + kalman.INITIAL_VELOCITY_VARIANCE[0] * s * t
        wiener = kalman.POSITION_NOISE_DENSITY[0] * shared_time
        integrated_wiener = shared_time**3 / 3 + abs(s - t) * shared_time**2 / 2
        return initial + wiener + kalman.VELOCITY_NOISE_DENSITY[0] * integrated_wiener

    is_later = frames != first_frame  # the first box is the prior mean
    prior_mean = lefts[frames.argmin()]
    covariance = compute_kernel(frames[is_later], frames[is_later])
    covariance += kalman.MEASUREMENT_VARIANCE[0] * np.eye(5)
    weights = np.linalg.solve(covariance, lefts[is_later] - prior_mean)
    expected_lefts = prior_mean + compute_kernel(output_frames, frames[is_later]) @ weights
    actual = smooth(frames, [make_box(x) for x in lefts], output_frames, frame_rate)
    assert actual == pytest.approx(np.array([make_box(x) for x in expected_lefts]))


def test_smooth_extrapolates_and_accepts_single_box():
    frames = range(10, 40)
    boxes = smooth(frames, [make_box(2 * frame) for frame in frames], [5, 45])
    assert boxes[:, 0] == pytest.approx([10, 90], abs=1)
    assert smooth([4], [make_box(7)], [4, 9]) == pytest.approx(np.array([make_box(7)] * 2))


def test_smooth_rejects_duplicate_frame_numbers():
    with pytest.raises(ValueError, match="one unique frame number per box"):
        smooth([4, 4], [make_box(7)] * 2, [4])
