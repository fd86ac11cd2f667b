"""The HTTP interface, through real sockets."""

import base64
import json
import logging
import signal
import socket
import threading
from http.client import HTTPConnection, IncompleteRead
from urllib.parse import quote, urlsplit

import cv2
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.page.fake_controller import BOX, MODEL, TOKEN, FakeController
from vda.data.drawing import get_class_colour
from vda.errors import UserError
from vda.serving.page import previews
from vda.serving.page.monitoring import check_health
from vda.serving.page.server import ServerAddress, serve_page
from vda.serving.status import CameraStatus

LOOPBACK = ServerAddress("127.0.0.1", 0)
ROUTES = [
    *(f"GET {path}" for path in ("/", "/status", "/healthz", "/metrics", "/detections")),
    *("GET /cameras/gate", "GET /cameras/gate/frame.jpg", "POST /previews"),
    *(f"POST /cameras/gate/{action}" for action in ("pause", "continue", "rollback")),
]


def open_response(url, route, headers=(), body=None):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=30)
    headers = {"Connection": "close", "Content-Type": "application/json", **dict(headers)}
    connection.request(*route.split(), body and json.dumps(body), headers)
    return connection.getresponse()


def get_status_code(url, route, headers=()):
    with open_response(url, route, headers) as response:
        return response.status


def fetch_json(url, route, body=None):
    with open_response(url, route, body=body) as response:
        return json.load(response)


def decode_jpeg(content):
    return cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)


def test_status_has_every_field(url, controller):
    status = fetch_json(url, "GET /status")

    assert status == {"health": "ok", "cameras": list(map(vars, controller.list_statuses()))}
    assert fetch_json(url, "GET /cameras/yard") == status["cameras"][1]
    events = status["cameras"][1]["events"]
    for count, expected in (0, []), (1, events[1:]), (3, events):
        [camera] = fetch_json(url, f"GET /status?camera=yard&events={count}")["cameras"]
        assert (camera["name"], camera["events"]) == ("yard", expected)


def test_status_is_strict_json(url, controller):
    models = [MODEL | {"agreement": np.float32(0.5)}]
    controller.update("gate", drift=float("nan"), input="caf\udce9.mp4", models=models)

    camera = fetch_json(url, "GET /cameras/gate")

    assert (camera["drift"], camera["input"]) == (None, "caf?.mp4")
    assert camera["models"][0]["agreement"] == 0.5


def test_unknown_paths_and_cameras_are_not_found(url):
    routes = [route.replace("gate", "nobody") for route in ROUTES if "gate" in route]
    routes += [f"GET /{path}?camera=nobody" for path in ("status", "healthz", "detections")]
    routes += ["GET /docs", "GET /redoc", "GET /openapi.json", "GET /static/app.py"]
    assert {get_status_code(url, route) for route in routes} == {404}


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        ("running waiting finished", "ok"),
        ("finished", "ok"),
        ("running stalled", "degraded"),
        ("waiting failed", "degraded"),
        ("connecting", "unhealthy"),
        ("stalled failed finished", "unhealthy"),
        ("", "unhealthy"),
    ],
)
def test_health_follows_the_states(states, expected):
    statuses = [CameraStatus(name="", input="", state=state) for state in states.split()]
    assert check_health(statuses) == expected


def test_health_check_status_codes(url, controller):
    def get_status_codes():
        queries = "", "?strict=true", "?camera=gate", "?camera=yard"
        return [get_status_code(url, f"GET /healthz{query}") for query in queries]

    assert get_status_codes() == [200, 200, 200, 200]
    controller.update("gate", state="stalled")
    assert get_status_codes() == [200, 503, 503, 200]
    assert fetch_json(url, "GET /healthz") == {"health": "degraded", "down": {"gate": "stalled"}}
    controller.update("yard", state="failed")
    assert get_status_codes() == [503, 503, 503, 503]


def test_metrics_parse_with_any_camera_name():
    name = 'a "b"\\\nü'
    controller = FakeController([name, "yard"])
    controller.update("yard", state="failed", latency_p95=None, serving_model=None)
    with serve_page(controller, LOOPBACK) as url, open_response(url, "GET /metrics") as response:
        families = text_string_to_metric_families(response.read().decode())

    values = {
        (sample.name, *map(sample.labels.get, sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }
    expected = {
        ("vda_frames_total", name): 500,
        ("vda_dropped_frames_total", name): 7,
        ("vda_frames_per_second", name): 12.5,
        ("vda_latency_p95_seconds", name): 0.048,
        ("vda_latency_p95_seconds", "yard"): None,
        ("vda_drift", name): 0.25,
        ("vda_camera_up", name): 1,
        ("vda_camera_up", "yard"): 0,
        ("vda_serving_adapted_model", "yard"): 0,
        ("vda_camera_state", "yard", "failed"): 1,
        ("vda_camera_state", "yard", "running"): 0,
        ("vda_learning_state", name, "active"): 1,
    }
    assert {key: values.get(key) for key in expected} == expected


def test_detections_are_streamed_until_shutdown(controller):
    controller.add_frame("gate", 1)
    with serve_page(controller, LOOPBACK) as url:
        unfiltered = open_response(url, "GET /detections")
        filtered = open_response(url, "GET /detections?camera=yard&min_score=0.5")
        controller.add_frame("gate", 2)
        first = json.loads(unfiltered.readline())
        controller.add_frame("yard", 3)

    assert first == {
        "camera": "gate",
        "frame": 2,
        "seconds": 0.2,
        "time": 1.8e9,
        "latency": None,
        "width": 1280,
        "height": 720,
        "detections": [
            {"box": list(BOX), "class": "person", "score": 0.9, "id": 3},
            {"box": [64, 400, 200, 600], "class": "car", "score": 0.1, "id": None},
        ],
    }
    assert json.loads(unfiltered.read())["frame"] == 3
    assert json.loads(filtered.read())["detections"] == first["detections"][:1]


def test_shutdown_disconnects_a_client_that_does_not_read(controller, caplog):
    is_polled = threading.Semaphore(0)
    controller.add_frame("gate", classes=("x" * 2**24, "car"))  # fills the socket's buffers

    def list_results(cursor=None):
        is_polled.release()
        return controller.results, 0

    controller.list_results = list_results
    with serve_page(controller, LOOPBACK) as url:
        response = open_response(url, "GET /detections")
        assert all(is_polled.acquire(timeout=30) for _ in range(3))

    assert "page" not in [thread.name for thread in threading.enumerate()]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    with pytest.raises((IncompleteRead, ConnectionError)):
        response.read()


def test_actions_reach_the_controller():
    name = "gate #1 ü?%2F"
    controller = FakeController([name, "yard"])
    controller.update("yard", learning="off", serving_model=None)
    with serve_page(controller, LOOPBACK) as url:
        path = f"/cameras/{quote(name)}"
        assert fetch_json(url, f"POST {path}/pause")["learning"] == "paused"
        assert fetch_json(url, f"POST {path}/continue")["learning"] == "idle"
        assert fetch_json(url, f"POST {path}/rollback")["serving_model"] is None
        assert get_status_code(url, f"GET {path}/pause") == 405
        assert get_status_code(url, "POST /cameras/yard/pause") == 409
    assert controller.actions == [(name, "pause"), (name, "continue"), (name, "rollback")]


def test_previews_are_downscaled_and_encoded_once_per_frame(url, controller, monkeypatch):
    encoded_shapes, encode_jpeg = [], previews.encode_jpeg

    def record_encoding(image, quality):
        encoded_shapes.append(image.shape[:2])
        return encode_jpeg(image, quality)

    def fetch_previews(**fields):
        requests = [{"camera": name, **fields} for name in ("gate", "yard", "nobody")]
        return fetch_json(url, "POST /previews", requests)

    monkeypatch.setattr(previews, "encode_jpeg", record_encoding)
    controller.add_frame("gate", 1)
    [preview] = fetch_previews(width=150)

    image = decode_jpeg(base64.b64decode(preview["image"]))
    assert image.shape == (108, 192, 3) and np.allclose(image, (0, 0, 200), atol=3)
    assert [detection["box"] for detection in preview["detections"]] == [list(BOX)]
    assert fetch_previews(width=190) == [preview]
    assert fetch_previews(width=190, frame=1) == []
    controller.add_frame("gate", 2)
    controller.add_frame("gate", 3)
    assert fetch_previews(width=10**6, frame=1)[0]["frame"] == 3
    assert encoded_shapes == [(108, 192), (360, 640)]


def test_snapshot_has_the_confident_boxes(url, controller):
    assert get_status_code(url, "GET /cameras/gate/frame.jpg") == 503
    controller.add_frame("gate", colour=(0, 0, 0))
    with open_response(url, "GET /cameras/gate/frame.jpg") as response:
        image = decode_jpeg(response.read()).astype(int)

    assert np.allclose(image[180, 160], get_class_colour(0), atol=70)  # the left edge of BOX
    assert image[250, 32].max() < 20  # that of the low-scoring box


def test_foreign_host_header_is_rejected(url, controller):
    for host in "rebound.test", "127.0.0.1.rebound.test:80", "localhost:80@rebound.test", "":
        assert {get_status_code(url, route, {"Host": host}) for route in ROUTES} == {403}
    for host in "localhost:9000", "[::1]:9000", "127.0.0.1":
        assert get_status_code(url, "GET /status", {"Host": host}) == 200
    assert controller.actions == []


def test_cross_origin_requests_are_rejected(url, controller):
    for headers in (
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"},
        {"Origin": "http://127.0.0.1"},
        {"Origin": "null"},
    ):
        assert {get_status_code(url, route, headers) for route in ROUTES} == {403}
    link = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert [route for route in ROUTES if get_status_code(url, route, link) != 403] == ["GET /"]
    assert controller.actions == []
    assert get_status_code(url, "POST /cameras/gate/pause", {"Origin": url.rstrip("/")}) == 200


def test_responses_forbid_embedding_and_caching(url, controller):
    controller.add_frame("gate")
    for route in "GET /", "GET /cameras/gate/frame.jpg", "GET /missing":
        with open_response(url, route) as response:
            assert response.headers["Cross-Origin-Resource-Policy"] == "same-origin"
            assert "frame-ancestors 'none'" in response.headers["Content-Security-Policy"]
            assert response.headers["Cache-Control"] == "no-store"


def test_token_is_needed_on_every_route(controller, caplog):
    caplog.set_level(logging.DEBUG, "vda")
    with serve_page(controller, ServerAddress("0.0.0.0", 0, TOKEN)) as url:
        for value in "", "Bearer", f"Bearer {TOKEN[:-1]}", f"Basic {TOKEN}", "Bearer é":
            headers = {"Authorization": value}
            assert {get_status_code(url, route, headers) for route in ROUTES} == {401}
        assert controller.actions == []
        headers = {"Authorization": f"bearer {TOKEN}", "Host": "camera-server.test"}
        assert {get_status_code(url, route, headers) for route in ROUTES}.isdisjoint({401, 403})
    assert url in caplog.text and TOKEN not in caplog.text


def test_port_is_exclusive_and_released(controller):
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    with serve_page(controller, LOOPBACK) as url:
        address = ServerAddress("localhost", urlsplit(url).port)
        assert get_status_code(url, "GET /") == 200
        assert list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))) == handlers
        message = f"--serve localhost:{address.port}: cannot listen: .* in use$"
        with pytest.raises(UserError, match=message), serve_page(controller, address):
            pass
    with serve_page(controller, address):
        assert get_status_code(url, "GET /") == 200


def test_ipv6_is_served_if_the_machine_has_it(controller):
    address = ServerAddress("::1", 0)
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        with pytest.raises(UserError, match=r"\[::1\]:0: cannot listen"):
            address.create_listener()
    else:
        with serve_page(controller, address) as url:
            assert url.startswith("http://[::1]:") and get_status_code(url, "GET /status") == 200
