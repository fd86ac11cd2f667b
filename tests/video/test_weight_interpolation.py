"""Interpolation between a student and the model that it started from."""

import copy

import torch

from tests.helpers.support import tiny_detector
from vda.video.weight_interpolation import interpolate_weights


def test_weights_are_interpolated_except_those_of_a_new_class():
    initial_model = tiny_detector()
    student = copy.deepcopy(initial_model)
    student.set_classes(["bus"], keep_others=True)
    for parameter in student.parameters():
        parameter.data += 1
    interpolated = interpolate_weights(initial_model, student, 0.25)
    torch.testing.assert_close(
        next(interpolated.parameters()), next(initial_model.parameters()) + 0.25
    )
    torch.testing.assert_close(
        interpolated.get_class_rows(["car"]),
        [rows + 0.25 for rows in initial_model.get_class_rows(["car"])],
    )
    torch.testing.assert_close(
        interpolated.get_class_rows(["bus"]), student.get_class_rows(["bus"])
    )
