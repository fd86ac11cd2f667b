"""The page in Chromium."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from tests.serving.page.fake_controller import TOKEN, FakeController
from vda.data.drawing import get_class_colour
from vda.serving.page.server import ServerAddress, serve_page

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=30_000)

LOOPBACK = ServerAddress("127.0.0.1", 0)
PHONE = {"viewport": {"width": 360, "height": 740}, "is_mobile": True, "has_touch": True}
LAN_HOST = "camera-server.test"  # resolves to loopback, but is not a secure context


@pytest.fixture(scope="module")
def browser():
    if not (path := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium")
    with sync_api.sync_playwright() as playwright:
        rules = f"MAP {LAN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"
        arguments = [f"--host-resolver-rules={rules}", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=path, args=arguments)


@pytest.fixture
def open_page(browser):
    """Return a function that opens a URL. A script error or a CSP violation fails the test."""
    contexts, messages = [], []

    def open_url(url, **options):
        contexts.append(browser.new_context(**options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: messages.append(str(error)))
        page.on("console", lambda entry: entry.type == "error" and messages.append(entry.text))
        page.goto(url)
        return page

    yield open_url
    for context in contexts:
        context.close()
    expected = "Failed to load resource", "The Cross-Origin-Opener-Policy header has been ignored"
    assert [text for text in messages if not text.startswith(expected)] == []


def get_tile(page, name):
    return page.get_by_role("article", name=name, exact=True)


def wait_for_frame(tile, number):
    expect(tile.get_by_role("img", name=f"Frame {number}, detections: 1")).to_be_visible()


def read_pixel(tile, x_fraction, y_fraction):
    script = """(canvas, [x, y]) => [...canvas.getContext("2d")
        .getImageData(x * canvas.width, y * canvas.height, 1, 1).data.slice(0, 3)]"""
    return tile.locator("canvas").evaluate(script, [x_fraction, y_fraction])


def test_tiles_show_frames_boxes_and_statistics(open_page, url, controller):
    controller.add_frame("gate", 1, colour=(0, 0, 200))
    page = open_page(url)
    gate = get_tile(page, "gate")

    wait_for_frame(gate, 1)
    assert read_pixel(gate, 0.5, 0.5) == pytest.approx((0, 0, 200), abs=5)
    assert read_pixel(gate, 0.25, 0.5) == pytest.approx(get_class_colour(0), abs=70)
    expect(gate.get_by_role("definition")).to_have_text(["12.5", "48 ms", "7", "0.25"])
    expect(gate).to_contain_text("model frame-000120")

    controller.add_frame("gate", 2, colour=(200, 0, 0))
    controller.update("yard", state="failed", error="cannot open", latency_p95=None)
    wait_for_frame(gate, 2)
    assert read_pixel(gate, 0.5, 0.5) == pytest.approx((200, 0, 0), abs=5)
    expect(get_tile(page, "yard").get_by_text("cannot open")).to_be_visible()
    expect(page.get_by_role("banner")).to_contain_text("1 running · 1 failed")


def test_keyboard_pauses_continues_and_rolls_back(open_page, url, controller):
    page = open_page(url)
    gate = get_tile(page, "gate")
    expect(gate).to_be_visible()

    def press_keys(*keys):
        for key in keys:
            page.keyboard.press(key)

    press_keys("Tab", "Enter")
    expect(gate.get_by_text("drift detected")).to_be_visible()
    expect(gate.get_by_text("frame-000120 (serving)")).to_be_visible()
    press_keys("Tab", "Enter")
    expect(gate.get_by_role("button", name="Continue learning")).to_be_focused()
    press_keys("Space")
    expect(gate.get_by_role("button", name="Pause learning")).to_be_focused()
    press_keys("Tab", "Enter")
    expect(page.get_by_role("dialog", name="Roll back gate")).to_be_visible()
    press_keys("Enter")  # the focus is on Cancel
    assert controller.actions == [("gate", "pause"), ("gate", "continue")]
    press_keys("Enter", "Tab", "Enter")
    expect(gate.get_by_text("original (serving)")).to_be_visible()
    expect(gate.get_by_role("button", name="Roll back")).to_be_disabled()
    assert controller.actions[2:] == [("gate", "rollback")]


def test_names_and_events_stay_text(open_page):
    name = """<img src=x onerror="alert('ü')"> #?%"""
    controller = FakeController([name])
    controller.update(name, input=name, error=name, events=[{"frame": 1, "what": name}])
    controller.add_frame(name, classes=("__proto__", name))
    with serve_page(controller, LOOPBACK) as url:
        page = open_page(url, **PHONE)
        tile = get_tile(page, name)
        wait_for_frame(tile, 1)
        expect(tile.get_by_text(name, exact=True)).to_have_count(4)
        assert tile.locator("img").count() == 0
        tile.get_by_role("button", name="Pause learning").tap()
        expect(tile.get_by_role("button", name="Continue learning")).to_be_visible()


def test_phone_requests_only_visible_previews(open_page):
    names = [f"{'long_name_' * 5}{index:02}" for index in range(100)]
    controller = FakeController(names)
    for name in names:
        controller.add_frame(name)
    with serve_page(controller, LOOPBACK) as url:
        page = open_page(url, color_scheme="dark", **PHONE)
        wait_for_frame(get_tile(page, names[0]), 1)
        assert controller.previewed_names <= set(names[:12])
        assert page.evaluate("document.documentElement.scrollWidth") == 360

        get_tile(page, names[-1]).scroll_into_view_if_needed()
        wait_for_frame(get_tile(page, names[-1]), 1)
        assert names[50] not in controller.previewed_names
        page.get_by_role("searchbox").fill("NAME_5")
        expect(page.get_by_role("article")).to_have_count(10)


def test_lost_connection_is_shown_and_recovers(open_page, controller):
    controller.add_frame("gate", colour=(0, 0, 200))
    with serve_page(controller, LOOPBACK) as url:
        page = open_page(url)
        wait_for_frame(get_tile(page, "gate"), 1)
    expect(page.get_by_role("alert")).to_contain_text("No connection")

    restarted = FakeController(["dock"])
    restarted.add_frame("dock")
    with serve_page(restarted, ServerAddress("127.0.0.1", urlsplit(url).port)):
        wait_for_frame(get_tile(page, "dock"), 1)
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(page.get_by_role("article")).to_have_count(1)


def test_sign_in_on_a_phone(open_page, controller):
    controller.add_frame("gate")
    with serve_page(controller, ServerAddress("127.0.0.1", 0, TOKEN)) as url:
        page = open_page(url.replace("127.0.0.1", LAN_HOST), **PHONE)
        gate = get_tile(page, "gate")

        def sign_in(token):
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Sign in").tap()

        sign_in("wrong ☃")
        expect(page.get_by_role("alert")).to_have_text("This token is not valid.")
        assert not controller.previewed_names
        sign_in(TOKEN)
        wait_for_frame(gate, 1)
        page.reload()
        gate.get_by_role("button", name="Pause learning").tap()
        expect(gate.get_by_role("button", name="Continue learning")).to_be_visible()
        assert TOKEN not in page.url and page.context.cookies() == []
        assert page.evaluate("[sessionStorage.length, localStorage.length]") == [1, 0]

        page.get_by_role("button", name="Sign out").tap()
        expect(gate).to_have_count(0)
        assert page.evaluate("sessionStorage.length") == 0


CROSS_ORIGIN_SCRIPT = """async (url) => {
    const load = (tag, properties) => new Promise((resolve) => document.body.append(Object.assign(
        document.createElement(tag),
        {onload: () => resolve(true), onerror: () => resolve(false), ...properties},
    )));
    const canRead = (...request) => fetch(...request).then(() => true, () => false);
    await canRead(`${url}cameras/gate/pause`, {method: "POST", mode: "no-cors"});
    await load("iframe", {src: url, name: "embedded"});
    return {
        image: await load("img", {src: `${url}cameras/gate/frame.jpg`}),
        status: await canRead(`${url}status`),
        own_image: await load("img", {src: "/image.svg"}),
    };
}"""


def test_other_origins_can_neither_read_nor_control(browser, url, controller, tmp_path):
    controller.add_frame("gate")
    (tmp_path / "image.svg").write_text('<svg xmlns="http://www.w3.org/2000/svg"/>')
    (tmp_path / "index.html").write_text(
        f'<a href="{url}">link</a>'
        f'<form method="post" action="{url}cameras/gate/rollback"><button>submit</button></form>'
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, browser.new_page() as page:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        for host in "127.0.0.1", "localhost":  # the same site, and another
            page.goto(f"http://{host}:{server.server_port}/")
            results = page.evaluate(CROSS_ORIGIN_SCRIPT, url)
            assert results == {"image": False, "status": False, "own_image": True}
            assert page.frame("embedded").locator("#grid").count() == 0
            page.get_by_role("button").click()
            expect(page.get_by_text("cross-origin requests are not allowed")).to_be_visible()
        assert controller.actions == [] and not controller.previewed_names

        page.goto(f"http://localhost:{server.server_port}/")
        page.get_by_role("link").click()
        wait_for_frame(get_tile(page, "gate"), 1)
        server.shutdown()
