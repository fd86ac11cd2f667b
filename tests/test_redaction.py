"""Credentials in URLs reach no message, log, config or page."""

import json
import logging
import subprocess
import sys
import traceback
from pathlib import Path, PureWindowsPath

import pytest

from vda import redaction
from vda.cli import main
from vda.data.frames.urls import parse_url
from vda.detection.config import TrainConfig
from vda.engine.config import format_config
from vda.engine.run_directory import RunDirectory
from vda.errors import UserError, convert_to_user_error
from vda.redaction import redact_text, redact_values
from vda.reporting.report import write_report

CONFIG = "configs/demo/source_only.yaml"
# Every secret consists of these two strings, and nothing else contains them.
SECRET_PARTS = "Zq7", "Xj9"
PASSWORDS = [f"Zq7{middle}Xj9" for middle in ("", " ", "'", '"', "' \"", *"@/?#&=:,\\", "//")]
URLS = [
    *(f"rtsp://Zq7:{password}@127.0.0.1:9/live" for password in PASSWORDS),
    *(f"http://127.0.0.1:9/video?u=Zq7&p={password}" for password in PASSWORDS),
    *(f"rtsp://127.0.0.1:9/user=Zq7_password={password}_channel=1.sdp" for password in PASSWORDS),
    *(f"admin:{password}@127.0.0.1:9/live" for password in PASSWORDS),
    "rtsps://127.0.0.1:9/5nZq7RCmueGTKXj9",
    "https://Zq7Xj9@127.0.0.1:9/a b.mp4?Zq7#Xj9",
    "ftp://Zq7:123/Xj9@127.0.0.1:9/a",
    "127.0.0.1:9/video.cgi?loginpas=Zq7Xj9",
]


@pytest.fixture(autouse=True)
def isolate_redaction(monkeypatch, tmp_path):
    """A URL that one test registers must not be redacted for the next."""
    monkeypatch.setattr(redaction, "_redactions", {})
    monkeypatch.chdir(tmp_path)


def assert_no_secret(text):
    assert not any(part in text for part in SECRET_PARTS), text


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (
            "rtsp://a:p@ss/w@cam:554/Streaming/Channels/101",
            "rtsp://***@cam:554/Streaming/Channels/101",
        ),
        ("rtsp://a:p@[::1]/h264Preview_01_main", "rtsp://***@[::1]/h264Preview_01_main"),
        ("http://cam/videostream.cgi?loginuse=a&loginpas=b", "http://cam/videostream.cgi?***"),
        ("https://cam/live/index.m3u8#t", "https://cam/live/index.m3u8#***"),
        ("rtsp://cam/user=admin_password=x_channel=1.sdp", "rtsp://cam/user=***"),
        ("rtsps://cam:7441/5nPr7RCmueGTKMP7?enableSrtp", "rtsps://cam:7441/***?***"),
        ("https://cam/550e8400-e29b-41d4-a716-446655440000/a.mp4", "https://cam/***/a.mp4"),
        ("http://cam/clip@2x.mp4", "http://cam/clip@2x.mp4"),
    ],
)
def test_redacted_url_retains_only_safe_parts(url, expected):
    assert parse_url(url).redacted == expected
    for template in "{}", "{}: cannot read the video: timed out", "got '{}', not a number":
        assert redact_text(template.format(url)) == template.format(expected)
        assert redact_text(template.format(expected)) == template.format(expected)


def test_url_redacted_by_format_version_1_matches_current_redaction():
    url = parse_url("http://a:b@cam/v?ch=1&api_key=x&n=2")
    assert redact_text("http://***@cam/v?ch=1&api_key=***&n=2") == url.redacted


@pytest.mark.parametrize(
    "text",
    [
        "vkitti2?scene=1,2&variant!=fog: has no scene '3'",
        "/data/192.168.1.5/labels.json?split=val",
        r"C:\Users\ann@example.com\labels.json?split=val",
        "Training on cuda:0, in /Drive-ann@example.com/run",
        "stills/gate-12:30:00@2x.jpg",
        "hf-hub:timm/resnet18.a1_in1k@main",
        "torchvision:/models/5nPr7RCmueGTKMP7",
        "detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl",
        "Several machines need --dist-url tcp://HOST:PORT of the first one.",
        "INPUT has a password, but does not start with rtsp:// or http://",
        "Lost rtsp://***@cam/1 at 12:30. Is channel=1 right?",
        "AP@0.5:0.95 is 31",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_text(text) == redact_values(text) == text


def test_existing_file_name_resembling_user_info_is_not_redacted(tmp_path):
    (tmp_path / "gate:north@night.mp4").touch()
    for name in "gate:north@night.mp4", str(tmp_path / "gate:north@night.mp4"):
        assert redact_values(name) == name
        assert redact_text(f"{name}: is empty") == f"{name}: is empty"


def test_url_is_redacted_in_every_representation():
    for url in URLS:
        spellings = [url, repr(url), repr([url, url]), json.dumps(url), str(Path(url))]
        if "://" in url:
            spellings += [f"/data/{Path(url)}", str(PureWindowsPath(url))]
        for spelling in spellings:
            message = str(UserError(f"{spelling}: no such file"))
            assert_no_secret(message)
            assert message.endswith(": no such file")
        assert json.loads(redact_text(json.dumps({"input": url, "frames": 3})))["frames"] == 3
    assert redact_text("'rtsp://Zq7:Xj9...'") == "'rtsp://***...'"


def test_url_identity_depends_on_camera_but_not_credentials():
    def get_identities(template):
        return {parse_url(template.format(value)).identity for value in ("1", "2")}

    for template in (
        "rtsp://admin:{}@cam/live",
        "http://cam/v?channel=1&loginpas={}",
        "http://cam/v?channel=1&x=secret{}&expires=179000000{{}}",
        "http://cam/v?session_id=a{}",
        "rtsp://cam/user=admin_password={}_channel=1.sdp",
    ):
        assert len(get_identities(template)) == 1, template
    for template in (
        "rtsp://admin:x@cam{}/live",
        "http://cam/v?channel={}&loginpas=x",
        "http://cam/api/stream.mp4?src=door{}",
        "rtsp://cam/user=admin_password=x_channel={}.sdp",
        "rtsps://cam/5nPr7RCmueGTKMP{}",
    ):
        assert len(get_identities(template)) == 2, template
    assert_no_secret(repr(parse_url(URLS[0])))


def test_log_records_are_redacted_before_any_handler(caplog):
    logger = logging.getLogger("vda.data.new_module")
    logger.warning("%s has 3 frames", "http://cam/v?p=Zq7: Xj9")
    logger.warning("Failed", exc_info=ValueError(URLS[0]))
    assert caplog.messages[0] == "http://cam/v?*** has 3 frames"
    assert "ValueError: rtsp://***@127.0.0.1:9/live" in caplog.text
    assert_no_secret(caplog.text + repr([vars(record) for record in caplog.records]))


def test_exception_cause_is_chained_unless_it_has_credentials():
    for message, is_chained in ("bad value", True), (URLS[0], False):
        with (
            pytest.raises(UserError) as caught,
            convert_to_user_error("a.json", "cannot read", ValueError),
        ):
            raise ValueError(message)
        assert (caught.value.__cause__ is not None) == is_chained
        assert_no_secret("".join(traceback.format_exception(caught.value)))


def test_config_errors_quote_no_credentials(tmp_path):
    file = tmp_path / "config.yaml"
    for url in *URLS[::13], f"rtsp://a:{'Zq7' * 30}@cam":
        for overrides in ["SEED", url], [url], [url, "1"], ["OUTPUT_DIR", url], ["A", f"[{url} {{"]:
            with pytest.raises(UserError) as caught:
                TrainConfig.load(CONFIG, overrides)
            assert_no_secret("".join(traceback.format_exception(caught.value)))
        quoted = json.dumps(url)
        for text in f"A: {quoted}: [", f"A: {quoted}\nA: {quoted}", f"_BASE_: {quoted}":
            file.write_text(text)
            with pytest.raises(UserError) as caught:
                TrainConfig.load(file)
            assert_no_secret("".join(traceback.format_exception(caught.value)))


def test_saved_config_is_redacted_and_still_resumable(tmp_path):
    overrides = ["DATASETS.UNLABELED", json.dumps(URLS), "DATASETS.TRAIN", "kitti?split=train"]
    config, run_directory = TrainConfig.load(CONFIG, overrides), RunDirectory(tmp_path / "run")
    with run_directory.start_run(config, resume=False, overwrite=False):
        assert_no_secret(run_directory.config.read_text())
    assert "kitti?split=train" in format_config(config)
    assert run_directory.describe_config_changes(config, ()) == ""
    changed_config = TrainConfig.load(CONFIG, [*overrides, "DATASETS.TRAIN", "kitti?split=val"])
    assert run_directory.describe_config_changes(changed_config, ()).startswith(
        "DATASETS.TRAIN was"
    )


def test_html_report_is_redacted(tmp_path):
    metrics = {"model": URLS[0], "image_size": {"min_size": 8, "max_size": 8}, "test": {}}
    write_report(tmp_path / "report.html", metrics, [], {}, f"<b>: {URLS[2]}")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;: rtsp://***@127.0.0.1:9/live" in page
    assert_no_secret(page)


@pytest.mark.parametrize(
    "command",
    [
        "URL",
        "data inspect URL",
        "data inspect a URL",
        "data generate --output toy --frames URL",
        "detect a b --output out --precision=URL",
        "export URL --format onnx --output a.onnx",
        "evaluate URL URL",
        "train --config-file URL",
        f"train --config-file {CONFIG} DATASETS.TRAIN URL",
        f"train --config-file {CONFIG} OUTPUT_DIR URL",
    ],
)
def test_no_argument_is_echoed_with_its_credentials(command, capsys):
    for url in *URLS[::5], "http://127.0.0.1:9/v?p=Zq7: Xj9", "rtsp://Zq7:123?Xj9@127.0.0.1:9":
        with pytest.raises(SystemExit) as caught:
            main([word.replace("URL", url) for word in command.split()])
        assert caught.value.code
        assert_no_secret(f"{caught.value.code} {capsys.readouterr()}")


def test_warnings_and_unexpected_tracebacks_are_redacted():
    program = (
        "import sys, warnings; from vda.cli import app, main\n"
        "@app.command()\n"
        "def fail(url: str):\n"
        "    warnings.warn(url)\n"
        "    raise KeyError(url) from ValueError(url)\n"
        "main()"
    )
    command = [sys.executable, "-c", program, "fail", URLS[4]]
    stderr = subprocess.run(command, capture_output=True, text=True).stderr
    assert stderr.count("rtsp://***@127.0.0.1:9/live") == 3
    assert_no_secret(stderr)


def test_message_about_a_redacted_url_keeps_its_cause(caplog):
    message = "rtsp://***@camera:554/1: nothing is listening"
    assert redact_values({"error": message}) == {"error": message}
    logging.getLogger("vda").error("%s. Retrying.", message)
    assert message in caplog.text
