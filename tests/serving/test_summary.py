import json
import re

from vda.serving.summary import write_summary

ADAPTED = {
    "input": "gate.mp4",
    "adapted": True,
    "verdict": "The adapted model is better.",
    "model": "out/cameras/gate/model",
    "frames": 12345,
    "dropped": 0,
    "agreement": {"original": 61.24, "adapted": 80.0},
    "labelled": {"original": None, "adapted": {"AP50": 71.0}},
    "score_threshold": 0.35,
    "state": "running",
    "frame_rate": 24.96,
    "latency_p95": 0.0834,
}


def read_table(directory):
    """Return the cells of the summary's table, by camera name and column title."""
    table = re.search("<table>(.*)</table>", (directory / "report.html").read_text(), re.DOTALL)[1]
    header, *rows = (
        [cell.strip() for cell in re.split("<t[hd]>", row)[1:]] for row in table.split("<tr>")[1:]
    )
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def test_table_has_only_the_columns_with_values(tmp_path):
    cameras = {"gate": ADAPTED, "yard": {"input": "yard.mp4", "error": "cannot open"}, "new": {}}

    metrics = write_summary(tmp_path, "stream", cameras)

    assert metrics == {"command": "stream", "cameras": cameras}
    assert json.loads((tmp_path / "metrics.json").read_text()) == metrics
    table = read_table(tmp_path)
    assert table["gate"] == {
        "state": "running",
        "frames": "12,345",
        "dropped": "0",
        "frames per second": "25.0",
        "p95 latency, ms": "83",
        "agreement, original": "61.2",
        "agreement, adapted": "80.0",
        "AP50, adapted": "71.0",
        "score threshold": "0.35",
    }
    assert set(table["yard"].values()) == {"-"}
    html = (tmp_path / "report.html").read_text()
    for text in "1 of 3 reported an error", "1 of 3 with an adapted model", "cannot open":
        assert text in html


def test_only_existing_reports_are_linked(tmp_path):
    (tmp_path / "cameras" / "gate #1").mkdir(parents=True)
    (tmp_path / "cameras" / "gate #1" / "report.html").touch()

    write_summary(tmp_path, "adapt", {"gate #1": ADAPTED, "yard": ADAPTED})

    links = re.findall('href="(.*?)"', (tmp_path / "report.html").read_text())
    assert set(links) == {"cameras/gate%20%231/report.html"}


def test_names_are_escaped_and_credentials_redacted(tmp_path):
    camera = {"input": "rtsp://admin:hunter2@camera.invalid/live", "detections": 7, "path": "a.txt"}

    write_summary(tmp_path, "detect", {"<b>": camera})

    assert read_table(tmp_path) == {"&lt;b&gt;": {"detections": "7"}}
    assert "<b>" not in (tmp_path / "report.html").read_text()
    assert all("hunter2" not in file.read_text() for file in tmp_path.iterdir())
