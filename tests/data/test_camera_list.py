"""`resolve_cameras`: arguments, directories of videos and YAML lists. No source is opened."""

import traceback
from urllib.parse import unquote, urlsplit

import pytest

from vda import redaction
from vda.data.camera_list import Camera, limit_frame_rate, resolve_camera_model, resolve_cameras
from vda.data.frames import ALL_FRAMES
from vda.data.frames.urls import parse_url
from vda.errors import UserError
from vda.outputs import MANIFEST_NAME

URL = "rtsp://127.0.0.1:8554/gate"


@pytest.fixture(autouse=True)
def isolated_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_text_secrets", set())
    monkeypatch.setattr(redaction, "_path_secrets", set())


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    return [directory / name for name in names]


def read_list(directory, text):
    (path := directory / "cameras.yaml").write_text(text)
    return resolve_cameras(path)


def get_names(inputs):
    return [camera.name for camera in resolve_cameras(inputs)]


def test_one_ordinary_input_is_not_a_list(tmp_path):
    video, *_ = create_files(tmp_path, "set/preview.mp4", "set/images/1.jpg", "set/images/2.jpg")
    (tmp_path / "data.yaml").write_text(
        "train: images\nnames: [car]\ndownload: https://localhost/a"
    )
    for input in video, [video], URL, "0", tmp_path / "set", tmp_path / "data.yaml":
        assert resolve_cameras(input) is None


def test_directory_of_videos_ignores_thumbnails_hidden_files_and_results(tmp_path):
    create_files(tmp_path, "cam10.mp4", "cam2.MOV", "cam2.jpg", "._cam2.MOV", "notes.txt")
    create_files(tmp_path, f"out/{MANIFEST_NAME}", "out/clip.mp4", "out/1.jpg", "out/2.jpg")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert get_names(tmp_path) == ["cam2", "cam10"]
    assert get_names([tmp_path, "0", URL]) == ["cam2", "cam10", "webcam-0", "127.0.0.1-8554-gate"]


def test_equal_stems_get_names_that_do_not_depend_on_order(tmp_path):
    files = create_files(tmp_path, "a/cam.mp4", "b/CAM.mp4", "x.mp4", "x.avi", "nul.mp4", "a:b .ts")
    expected = ["a-cam", "b-CAM", "x-mp4", "x-avi", "nul_", "a_b"]
    assert get_names(files) == expected
    assert get_names(files[::-1]) == expected[::-1]
    assert get_names([files[2], files[2]]) == ["x", "x-2"]


def test_url_name_has_no_credentials_and_survives_a_password_change():
    template = "rtsp://admin:{0}@127.0.0.1/live?channel={1}&token={0}"
    names = get_names([template.format("hunter2", 1), template.format("hunter2", 2)])
    assert get_names([template.format("other", 2), URL])[0] == names[1] != names[0]
    assert not any("hunter2" in name or "admin" in name for name in names)


def test_list_with_every_key_and_defaults(tmp_path):
    video, _ = create_files(tmp_path, "videos/yard.mp4", "models/yard/model.json")
    text = f"""
        classes: person
        cameras:
          - {{Name: 007, source: '{URL}', FPS: 2.5, ignore: [[0, 0, 10, 20]]}}
          - path: videos\\yard.mp4
            classes: [car, bus]
            model: models/yard
          - 1
          - {{url: missing.mp4, enabled: false}}
    """
    rectangle = (0, 0), (10, 0), (10, 20), (0, 20)
    assert read_list(tmp_path, text) == [
        Camera(
            name="007", input=URL, classes=("person",), frame_rate=2.5, ignored_regions=(rectangle,)
        ),
        Camera(
            name="yard",
            input=str(video),
            classes=("car", "bus"),
            model=str(tmp_path / "models/yard"),
        ),
        Camera(name="webcam-1", input="1", classes=("person",)),
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"- name: gate\n  url: {URL}",
        f"cameras:\n  gate: {URL}",
        f"gate:\n  url: {URL}",
        f"streams:\n- gate:\n    url: {URL}",
        f"name: gate\nurl: {URL}",
        f"\ufeffcameras:\r\n- name: gate\r\n  url: {URL}\r\n  classes:\r\n",
    ],
)
def test_layouts_of_a_list(tmp_path, text):
    assert read_list(tmp_path, text) == [Camera(name="gate", input=URL)]


@pytest.mark.parametrize(
    "entry",
    [
        "url: rtsp://${NAME}:${SECRET}@${HOST}/gate",
        "url: rtsp://${BOTH}@${HOST}/gate",
        "{url: 'rtsp://${HOST}/gate', username: '${NAME}', password: '${SECRET}'}",
    ],
)
def test_password_from_the_environment_may_have_any_character(tmp_path, monkeypatch, entry):
    password = "p@ss/w:o?r#d%41 ${X}'\"\\é\n"
    variables = {"NAME": "a@b", "SECRET": password, "BOTH": f"a@b:{password}"}
    for name, value in (variables | {"HOST": "127.0.0.1:8554"}).items():
        monkeypatch.setenv(name, value)
    [camera] = read_list(tmp_path, f"- {entry}")
    parts = urlsplit(parse_url(camera.input).unredacted)
    assert (unquote(parts.username), unquote(parts.password)) == ("a@b", password)
    assert (parts.port, parts.path, camera.name) == (8554, "/gate", "127.0.0.1-8554-gate")
    assert redaction.redact_text(f"refused {password}!") == "refused ***!"


def test_whole_url_and_stream_key_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", "rtsp://admin:a%40b@127.0.0.1/gate\n")
    monkeypatch.setenv("KEY", "sesame")
    gate, yard = read_list(tmp_path, "- ${GATE}\n- rtsp://127.0.0.1/live/${KEY}")
    assert gate.input == "rtsp://admin:a%40b@127.0.0.1/gate"
    assert yard.input.endswith("/sesame")
    assert "sesame" not in yard.name + parse_url(yard.input).redacted


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no cameras"),
        ("camras:\n- 0", "unknown key 'camras'. Did you mean 'cameras'"),
        (
            "- {url: 0, frame_rte: 5}",
            "camera 1: unknown key 'frame_rte'. Did you mean 'frame_rate'",
        ),
        ("- 0\n- name: a", "camera 2: has no `url`"),
        ("- {url: 0, path: 1}", "second value for `url`"),
        ("- {url: 0, name: Gate}\n- {url: 1, name: gate}", "Two cameras have the name 'gate'"),
        ("- {url: 0, name: ../up}", "not a valid directory name"),
        ("- {url: 0, fps: 0}", "must be a number above 0"),
        ("- {url: 0, ignore: [[1, 2, 3]]}", "ignored_regions: expected"),
        ("- missing.mp4", "missing.mp4: no such file"),
        ("- rtsp://admin:${VDA_UNSET}@127.0.0.1/a", "variable VDA_UNSET is not set"),
        pytest.param("- 0\n" * 1001, "limit of 1,000 cameras", id="too many"),
        ("- {url: 0, password: hunter2, password: hunter2}", "cameras.yaml:1: cannot read as YAML"),
        ("- url: 0\n  password: *hunter2", "cameras.yaml:2: cannot read as YAML"),
        ("- url: 0\n  password: !hunter2 x", "cannot read as YAML"),
        ("- url: 0\n  password: !!binary hunter2é", "cannot read as YAML"),
        ('- url: "rtsp://admin:hunter2@127.0.0.1', "cannot read as YAML"),
        ("- {url: 0, password: a,hunter2}", "not a `key: value` line"),
        ("- rtsp://admin:hunter2: x@127.0.0.1/a", "not a `key: value` line"),
        ("- admin:hunter2@127.0.0.1/a", "does not start with rtsp://"),
        ("- rtps://admin:hunter2@127.0.0.1/a", "reads only rtsp"),
        ("- {url: 0, name: 'rtsp://admin:hunter2@127.0.0.1'}", "`name` is a URL"),
    ],
)
def test_invalid_list_is_refused_without_showing_credentials(tmp_path, text, message):
    with pytest.raises(UserError, match=message) as error:
        read_list(tmp_path, text)
    assert "hunter2" not in "".join(traceback.format_exception(error.value))


def test_missing_argument_is_refused():
    with pytest.raises(UserError, match=r"missing\.mp4: no such file"):
        resolve_cameras([URL, "missing.mp4"])


def test_limit_frame_rate():
    steps = [limit_frame_rate(ALL_FRAMES, rate, 10).step for rate in (5, 10, 25, 29.97, 30.1)]
    assert steps == [1, 1, 3, 3, 3]
    assert list(limit_frame_rate(range(5, 20, 2), 30, 5)) == [5, 11, 17]
    assert limit_frame_rate(ALL_FRAMES, 30, None) == ALL_FRAMES


def test_resolve_camera_model(tmp_path):
    create_files(tmp_path, "cameras/gate/model/model.json")
    gate, yard = Camera(name="gate", input="0"), Camera(name="yard", input="1")
    assert resolve_camera_model("hub/name", gate) == "hub/name"
    assert resolve_camera_model(tmp_path, Camera(name="gate", input="0", model="own")) == "own"
    assert resolve_camera_model(tmp_path, gate) == str(tmp_path / "cameras/gate")
    with pytest.raises(UserError, match=r"no model for the camera 'yard'.*'gate'"):
        resolve_camera_model(tmp_path, yard)
    create_files(tmp_path, "model/model.json")
    assert resolve_camera_model(tmp_path, yard) == str(tmp_path)
