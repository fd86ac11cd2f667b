import pytest

from tests.serving.page.fake_controller import FakeController
from vda.serving.page.server import ServerAddress, serve_page


@pytest.fixture
def controller():
    return FakeController()


@pytest.fixture
def url(controller):
    with serve_page(controller, ServerAddress("127.0.0.1", 0)) as page_url:
        yield page_url
