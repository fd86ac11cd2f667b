"""Images and video of more than 8 bits are mapped with full contrast and without flicker."""

import itertools
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from tests.helpers.videos import encode_video
from vda.data.decoding.cropping import Crop
from vda.data.decoding.decoder import DecodedFrame
from vda.data.decoding.high_depth import LiveToneMapper
from vda.data.frames import extract_stills, open_source
from vda.data.images import read_image

HEIGHT, WIDTH = 64, 96
BACKGROUND = np.s_[:, 48:]  # which no hot object covers


def make_scene(seed=0):
    """Return a smooth random (HEIGHT, WIDTH) texture from 0 to 1."""
    coarse = np.random.default_rng(seed).random((HEIGHT // 8, WIDTH // 8))
    scene = cv2.resize(coarse, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    return (scene - scene.min()) / np.ptp(scene)


def make_frames(count, level=29000, span=1000, drift=0, hot_frames=(), heat=20000):
    """Return a static scene with sensor noise. The hot object covers a quarter of the frame."""
    rng, frames = np.random.default_rng(1), []
    for index in range(count):
        noise = rng.normal(0, 0.002, (HEIGHT, WIDTH))
        frame = level + drift * index + span * (make_scene() + noise)
        if index in hot_frames:
            frame[8:56, 8:40] += heat
        frames.append(frame)
    return frames


def write_images(directory, frames, dtype=np.uint16, suffix=".png"):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{index + 1}{suffix}" for index in range(len(frames))]
    for path, frame in zip(paths, frames, strict=True):
        assert cv2.imwrite(str(path), frame.astype(dtype))
    return paths


def make_video_frame(values, pixel_format):
    """`values` are the samples of every plane but chroma, which is neutral."""
    frame = av.VideoFrame(WIDTH, HEIGHT, pixel_format)
    for index, plane in enumerate(frame.planes):
        rows = np.frombuffer(plane, "<f4" if "f32" in pixel_format else "<u2")
        rows = rows.reshape(plane.height, -1)
        if index and pixel_format.startswith("yuv"):
            rows[:] = 1 << frame.format.components[0].bits - 1
        elif pixel_format == "rgb48le":
            rows[:, : 3 * WIDTH] = np.repeat(values, 3, axis=1)
        else:
            rows[:, :WIDTH] = values
    return frame


def write_high_depth_video(path, frames, pixel_format="gray16le", codec="ffv1", options=None):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 25, {"strict": "experimental"} | (options or {}))
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = WIDTH, HEIGHT, pixel_format
        for values in frames:
            container.mux(stream.encode(make_video_frame(values, pixel_format)))
        container.mux(stream.encode())
    return path


def read_source_images(path):
    return np.array([frame.picture for frame in open_source(path).frames()])


def map_live_frames(frames, interval=0.04):
    mapper, images = LiveToneMapper(), []
    for index, values in enumerate(frames):
        frame = make_video_frame(values, "gray16le")
        image = mapper.convert(
            DecodedFrame(index + 1, index * interval, frame, Fraction(1), Crop())
        )
        images.append(frame.to_ndarray(format="rgb24") if image is None else image)
    return np.array(images)


@pytest.fixture(params=["video", "stills", "pages", "live"])
def read_sequence(request, tmp_path):
    def read(frames):
        if request.param == "live":
            return map_live_frames(frames)
        if request.param == "video":
            return read_source_images(write_high_depth_video(tmp_path / "a.mkv", frames))
        if request.param == "pages":
            cv2.imwritemulti(str(tmp_path / "a.tif"), [f.astype(np.uint16) for f in frames])
            return read_source_images(tmp_path / "a.tif")
        write_images(tmp_path, frames)
        return read_source_images(tmp_path)

    return read


def assert_matches_scene(image, scene, min_range=200, region=np.s_[:]):
    grey = image[region][..., 1].astype(float)
    assert np.ptp(grey) >= min_range
    assert np.corrcoef(grey.ravel(), scene[region].ravel())[0, 1] > 0.98


def measure_flicker(images):
    """Return the largest change of the background from the first frame, in mean grey levels."""
    backgrounds = np.array([image[BACKGROUND] for image in images], float)
    return np.abs(backgrounds - backgrounds[0]).mean(axis=(1, 2, 3)).max()


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize(
    ("suffix", "dtype", "level", "span"),
    [
        (".png", np.uint16, 29000, 1000),
        (".png", np.uint16, 0, 1023),
        (".png", np.uint16, 0, 16383),
        (".pnm", np.uint16, 0, 4095),
        (".jp2", np.uint16, 0, 16383),
        (".tif", np.uint16, 7000, 60),
        (".tif", np.int8, -100, 200),
        (".tif", np.int16, -500, 900),
        (".tif", np.int32, 2_000_000_000, 500),
        (".tif", np.float32, 20, 9),
        (".tif", np.float32, 0.001, 0.002),
        (".tif", np.float64, -40, 70),
        (".pfm", np.float32, 290, 15),
    ],
)
def test_narrow_range_image_is_stretched_to_full_contrast(
    tmp_path, suffix, dtype, level, span, channel_count
):
    pixels = np.dstack([level + span * make_scene()] * channel_count).astype(dtype)
    # By default, OpenCV writes colour floats as LogLuv, and JPEG 2000 with losses.
    options = [cv2.IMWRITE_TIFF_COMPRESSION, 1, cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000]
    path = tmp_path / f"a{suffix}"
    assert cv2.imwrite(str(path), pixels, options)
    image = read_image(path)
    assert image.dtype == np.uint8 and image.shape == (HEIGHT, WIDTH, 3)
    assert np.abs(image[..., 0] - 255 * make_scene()).max() <= 6


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 65535), (np.float32, 1)])
def test_an_image_that_uses_its_nominal_range_is_not_stretched(tmp_path, dtype, white):
    expected = np.dstack([40 + 150 * make_scene(seed) for seed in range(3)]).round()
    pixels = (expected[..., ::-1] / 255 * white).astype(dtype)
    cv2.imwrite(str(tmp_path / "a.tif"), pixels, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), expected)


def test_a_night_scene_that_uses_its_nominal_range_is_not_stretched(tmp_path):
    expected = (10 + 20 * make_scene()).round()
    expected[:4] = np.linspace(30, 250, WIDTH).round()
    [path] = write_images(tmp_path, [expected * 257])
    np.testing.assert_array_equal(read_image(path)[..., 0], expected)


def test_defective_and_missing_pixels_do_not_set_the_range(tmp_path):
    pixels = 20 + 9 * make_scene()
    pixels[3::9, 3:40:7], pixels[7::9, 5:40:7], pixels[:, 44] = 0, 3e38, -273
    pixels[:8, :8], pixels[20, 1], pixels[21, 1] = np.nan, np.inf, -np.inf
    image = read_image(write_images(tmp_path, [pixels], np.float32, ".tif")[0])
    assert np.abs(image[..., 0] - 255 * make_scene())[BACKGROUND].max() <= 6
    assert image[[0, 20, 21], 1, 0].tolist() == [0, 255, 0]


@pytest.mark.parametrize("outlier", ["no data", "sun", "fire"])
def test_outlier_region_preserves_background_contrast(tmp_path, outlier):
    pixels = 29000 + 1000 * make_scene()
    if outlier == "fire":
        pixels[8:56, 8:40] += 35000 * make_scene(1)[8:56, 8:40]
    else:
        pixels[:16, :24] = 65535 if outlier == "sun" else 0
    assert_matches_scene(
        read_image(write_images(tmp_path, [pixels])[0]), make_scene(), 45, BACKGROUND
    )


@pytest.mark.parametrize(("value", "expected"), [(0, 0), (np.nan, 0), (0.6, 153), (300, 128)])
def test_a_constant_image_stays_constant(tmp_path, value, expected):
    [path] = write_images(tmp_path, [np.full((8, 8), value)], np.float32, ".tif")
    assert (read_image(path) == expected).all()


@pytest.mark.parametrize("hot_frames", [range(10, 13), range(3, 20)])
@pytest.mark.parametrize("drift", [0, -60])
def test_a_hot_object_causes_no_flicker(read_sequence, hot_frames, drift):
    images = read_sequence(make_frames(20, drift=drift, hot_frames=hot_frames))
    assert measure_flicker(images[1:]) < 1.5
    for image in images:
        assert_matches_scene(image, make_scene(), 70, BACKGROUND)
    assert images[11, 8:56, 8:40].min() >= images[11][BACKGROUND].max()


@pytest.mark.parametrize("noise", [0, 3])
def test_blank_initial_frames_do_not_affect_calibration(read_sequence, noise):
    blank = np.random.default_rng(0).normal(100, noise, (30, HEIGHT, WIDTH))
    images = read_sequence([*blank, *make_frames(40, hot_frames=range(35, 37))])
    assert images[:30].std(axis=(1, 2)).max() <= 10 * noise
    assert_matches_scene(
        images[30], make_scene(), 110
    )  # the hot object takes the rest of the range
    assert measure_flicker(images[30:]) < 3


def test_drift_over_the_full_range_is_compensated(read_sequence):
    for image in read_sequence(make_frames(40, level=1000, drift=1500)):
        assert_matches_scene(image, make_scene())


def test_live_mapping_recalibrates_over_hours_of_drift():
    spans = np.geomspace(300, 3000, 60)
    frames = [20000 + 80 * index + span * make_scene() for index, span in enumerate(spans)]
    for image in map_live_frames(frames, interval=120):
        assert_matches_scene(image, make_scene(), 128)


def test_live_recalibration_is_cross_faded():
    images = map_live_frames(make_frames(70, hot_frames=range(20, 70)), interval=1)
    steps = [measure_flicker(pair) for pair in itertools.pairwise(images)]
    assert measure_flicker(images) > 30 and max(steps) < 3


def test_small_level_change_is_not_compensated(tmp_path):
    images = read_source_images(
        write_high_depth_video(tmp_path / "a.mkv", make_frames(2, drift=200))
    )
    assert images[1].mean() - images[0].mean() == pytest.approx(255 * 200 / 1200, abs=2)


def test_image_has_the_same_pixels_via_source_path_and_symlink(tmp_path):
    paths = write_images(tmp_path / "sequence", make_frames(40, hot_frames=range(30, 40)))
    (link := tmp_path / "link.png").symlink_to(paths[7])
    first_read = read_image(paths[7])
    np.testing.assert_array_equal(read_source_images(tmp_path / "sequence")[7], first_read)
    np.testing.assert_array_equal(read_image(link), first_read)


def test_overwritten_images_invalidate_the_cached_calibration(tmp_path):
    read_image(write_images(tmp_path, make_frames(4, span=2000))[0])
    assert_matches_scene(
        read_image(write_images(tmp_path, make_frames(4, span=900))[0]), make_scene(), 250
    )


def test_unrelated_images_are_mapped_independently(tmp_path):
    ranges = [(100, 200), (29000, 1000), (0, 65535), (60000, 80), (29500, 3000), (0, 4095)]
    frames = [level + span * make_scene(seed) for seed, (level, span) in enumerate(ranges)]
    for seed, path in enumerate(write_images(tmp_path, frames)):
        assert_matches_scene(read_image(path), make_scene(seed), 250)


@pytest.mark.parametrize(("level", "span"), [(500, 100), (29400, 100), (0, 60000), (50000, 900)])
def test_outlier_image_in_a_sequence_keeps_its_contrast(tmp_path, level, span):
    frames = make_frames(12)
    frames[5] = level + span * make_scene(7)
    images = [read_image(path) for path in write_images(tmp_path, frames)]
    assert_matches_scene(images.pop(5), make_scene(7), 150)
    assert measure_flicker(images) < 1.5


@pytest.mark.parametrize(
    ("pixel_format", "level", "span"),
    [
        ("gray10le", 400, 100),
        ("gray12le", 0, 1000),
        ("gray16le", 29000, 1000),
        ("yuv420p10le", 500, 60),
        ("yuv420p10le", 2, 50),  # below the black level
        ("yuv444p16le", 0, 16383),
        ("gbrp12le", 1000, 300),
        ("rgb48le", 0, 4095),
        ("gbrpf32le", -5, 40),
    ],
)
def test_narrow_range_video_is_stretched_to_full_contrast(tmp_path, pixel_format, level, span):
    if pixel_format not in [
        video_format.name for video_format in av.Codec("ffv1", "w").video_formats
    ]:
        pytest.skip(f"this FFmpeg's FFV1 has no {pixel_format}")
    options = {"level": "4"} if "f32" in pixel_format else {}
    frames = [level + span * make_scene()] * 2
    images = read_source_images(
        write_high_depth_video(tmp_path / "a.mkv", frames, pixel_format, options=options)
    )
    assert np.abs(images[1, ..., 0] - 255 * make_scene()).max() <= 6


def test_ordinary_10_bit_video_is_converted_as_tagged_through_a_fade(tmp_path):
    expected = np.array([gain * 255 * make_scene() for gain in (0, 0.05, 1, 1, 1, 0.9, 0.3)])
    path = write_high_depth_video(tmp_path / "a.mkv", 64 + expected / 255 * 876, "yuv420p10le")
    assert np.abs(read_source_images(path)[..., 1] - expected).max() <= 3


@pytest.mark.parametrize(("level", "span"), [(30, 40), (175, 22)], ids=["night", "fog"])
def test_dim_10_bit_colour_video_is_converted_as_tagged(tmp_path, level, span):
    expected = np.dstack([level + span * make_scene() + tint for tint in (4, 0, -4)]).astype(
        np.uint8
    )
    path = encode_video(tmp_path / "a.mkv", [expected] * 2, "ffv1", pix_fmt="yuv420p10le")
    assert np.abs(read_source_images(path) - expected.astype(int)).max() <= 4


def test_mapped_frame_is_independent_of_the_frame_range(tmp_path):
    frames = make_frames(60, level=300, span=100, hot_frames=range(40, 60), heat=500)
    frames[:5] = np.zeros((5, HEIGHT, WIDTH))
    path = write_high_depth_video(
        tmp_path / "a.mp4", frames, "yuv420p10le", "libx264", {"crf": "4"}
    )
    images = read_source_images(path)
    assert measure_flicker(images[5:]) < 3
    [frame] = open_source(path).frames(range(50, 51))
    np.testing.assert_array_equal(frame.picture, images[49])
    (directory := tmp_path / "stills").mkdir()
    extract_stills(path, directory)
    assert cv2.PSNR(read_image(directory / "00000050.jpg"), images[49]) > 40
