"""An exported graph resizes images as vda does, in every runtime."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from tests.helpers.onnx_runtimes import compile_with_openvino, list_tensorrt_violations
from tests.helpers.zoo import make_noise_image
from vda.data.resize import Resize
from vda.detection.onnx.preprocessing import export_preprocessor
from vda.detection.onnx.resampling import resize_antialiased
from vda.detection.onnx.tracing import InputShape


@pytest.mark.parametrize("size", [(201, 150), (131, 97), (23, 11), (1, 1), (333, 70)], ids=str)
@pytest.mark.parametrize(
    ("rule", "max_differing_fraction"), [("stretch", 0.001), ("detectron2", 0.02)]
)
def test_filter_taps_reproduce_torch_and_pillow(size, rule, max_differing_fraction):
    image, resize = make_noise_image(), Resize(min_size=size[1], max_size=size[0], rule=rule)
    expected = (255 * resize(image, torch.device("cpu"))).round()
    images = torch.from_numpy(image)[None].float()
    [actual] = resize_antialiased(images, *expected.shape[:0:-1], quantize=rule == "stretch")
    assert (actual - expected).abs().max() <= 1
    assert (actual != expected).float().mean() <= max_differing_fraction


def test_runtimes_compute_the_size_that_the_long_side_limits(tmp_path):
    resize = Resize(min_size=96, max_size=160, rule="detectron2")
    detector = SimpleNamespace(preprocessing=SimpleNamespace(resize=resize), size_multiple=1)
    onnx.save(export_preprocessor(detector, InputShape()), path := tmp_path / "resize.onnx")
    session, run_openvino = onnxruntime.InferenceSession(path), compile_with_openvino(path)
    for image in make_noise_image(), make_noise_image(90, 400), make_noise_image(60, 41):
        expected = resize(image, torch.device("cpu"))[None]
        for pixels, _, _ in session.run(None, {"image": image}), run_openvino(image):
            np.testing.assert_allclose(pixels, expected, atol=1.01 / 255)


def test_tensorrt_check_reports_antialiasing_and_uint8_transpose():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        resize (uint8[1, 8, 8, 3] image) => (float[1, 3, 4, 4] pixels)
        <int64[4] size = {1, 3, 4, 4}> {
            planes = Transpose<perm = [0, 3, 1, 2]>(image)
            floats = Cast<to = 1>(planes)
            pixels = Resize<mode = "linear", antialias = 1>(floats, , , size)
        }
    """)
    assert list_tensorrt_violations(model) == [
        "Resize: antialias",
        "Transpose: UINT8 input",
        "Transpose: UINT8 output",
    ]
