import pytest

from tests.serving.page.fake_controller import TOKEN
from vda.errors import UserError
from vda.serving.page.server import ServerAddress


@pytest.fixture(autouse=True)
def unset_token(monkeypatch):
    monkeypatch.delenv("VDA_SERVE_TOKEN", raising=False)


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("8080", "127.0.0.1", 8080),
        ("0", "127.0.0.1", 0),
        ("LocalHost:80", "LocalHost", 80),
        ("127.0.0.2:65535", "127.0.0.2", 65535),
        ("[::1]:8080", "::1", 8080),
    ],
)
def test_loopback_needs_no_token(text, host, port):
    assert ServerAddress.parse(text) == ServerAddress(host, port, None)


@pytest.mark.parametrize(
    "text", ["", "localhost", ":80", "65536", "-1", "::1:80", "[::1]", "http://localhost:80", "8²"]
)
def test_invalid_address_is_rejected(text):
    with pytest.raises(UserError, match=r"expected \[HOST:\]PORT"):
        ServerAddress.parse(text)


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "192.0.2.1", "localhost.test"])
def test_other_hosts_need_a_token(host, monkeypatch):
    monkeypatch.setenv("VDA_SERVE_TOKEN", "")
    with pytest.raises(UserError, match=r"needs a token.*VDA_SERVE_TOKEN"):
        ServerAddress.parse(f"{host}:8080")

    monkeypatch.setenv("VDA_SERVE_TOKEN", f"{TOKEN}\n")
    address = ServerAddress.parse(f"{host}:8080")

    assert address.token == TOKEN
    assert str(address) == f"{host}:8080" and TOKEN not in repr(address)


@pytest.mark.parametrize("token", ["x" * 15, "correct horse battery", "é" * 20])
def test_invalid_token_is_rejected_without_being_shown(token, monkeypatch):
    monkeypatch.setenv("VDA_SERVE_TOKEN", token)
    with pytest.raises(UserError, match="at least 16 printable ASCII") as error:
        ServerAddress.parse("8080")
    assert token not in str(error.value)


def test_url_of_a_wildcard_address_is_loopback():
    assert ServerAddress("0.0.0.0", 0, TOKEN).format_url(81) == "http://127.0.0.1:81/"
    assert ServerAddress("::", 0, TOKEN).format_url(81) == "http://[::1]:81/"
