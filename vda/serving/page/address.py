"""The address of `--serve`, and its access token."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from typing import Self

from vda.errors import UserError, convert_to_user_error

TOKEN_VARIABLE = "VDA_SERVE_TOKEN"
MIN_TOKEN_LENGTH = 16
MAX_PORT = 65535
DEFAULT_HOST = "127.0.0.1"

_HOST = r"(?:\[(?P<ipv6>[\da-f.]*:[\da-f:.]*(?:%[\w.-]+)?)\]|(?P<name>[\w.-]+))"
_ADDRESS = re.compile(rf"(?:{_HOST}:)?(?P<port>\d{{1,5}})", re.ASCII | re.IGNORECASE)
_HOST_HEADER = re.compile(rf"{_HOST}(?::\d+)?", re.ASCII | re.IGNORECASE)
_TOKEN_ADVICE = 'Generate one with: python -c "import secrets; print(secrets.token_urlsafe())"'


@dataclass(frozen=True)
class ServerAddress:
    """Where the server listens. A `host` other than loopback without a `token` is a UserError.

    Attributes:
        host: A host name, or an IP address without brackets.
        port: The TCP port, or 0 for any free one.
        token: The secret that requests must present, or None.
    """

    host: str
    port: int
    token: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.token is None:
            if not is_loopback(self.host):
                raise UserError(
                    f"--serve {self}: an address other than loopback needs a token in the"
                    f" environment variable {TOKEN_VARIABLE}. {_TOKEN_ADVICE}"
                )
        elif not re.fullmatch(f"[!-~]{{{MIN_TOKEN_LENGTH},}}", self.token):
            raise UserError(
                f"{TOKEN_VARIABLE}: expected at least {MIN_TOKEN_LENGTH} printable ASCII"
                f" characters, without spaces. {_TOKEN_ADVICE}"
            )

    def __str__(self) -> str:
        return _join_host_port(self.host, self.port)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the address `[HOST:]PORT`, with the token in VDA_SERVE_TOKEN, if that is set."""
        match = _ADDRESS.fullmatch(text.strip())
        if not match or int(match["port"]) > MAX_PORT:
            raise UserError(
                f"--serve {text}: expected [HOST:]PORT with a port from 0 to {MAX_PORT},"
                " such as 8080, 0.0.0.0:8080 or [::1]:8080"
            )
        host = match["ipv6"] or match["name"] or DEFAULT_HOST
        return cls(host, int(match["port"]), os.environ.get(TOKEN_VARIABLE, "").strip() or None)

    def create_listener(self) -> socket.socket:
        """Return a socket that listens on this address, or raise a UserError."""
        # localhost is not resolved, so that it is loopback whatever the resolver returns.
        host = DEFAULT_HOST if self.host.lower() == "localhost" else self.host
        with convert_to_user_error(f"--serve {self}", "cannot listen", UnicodeError):
            candidates = socket.getaddrinfo(host, self.port, type=socket.SOCK_STREAM)
            family, *_, address = min(candidates, key=lambda entry: entry[0] != socket.AF_INET)
            is_dual_stack = address[0] == "::" and socket.has_dualstack_ipv6()
            try:
                return socket.create_server(address, family=family, dualstack_ipv6=is_dual_stack)
            except OSError as error:  # its message repeats the address as a tuple
                raise OSError(error.errno, str(error.strerror).partition(" (while")[0]) from None

    def format_url(self, port: int) -> str:
        """Return the page's URL on this machine, given the `port` that was bound."""
        host = {"0.0.0.0": DEFAULT_HOST, "::": "::1"}.get(self.host, self.host)
        return f"http://{_join_host_port(host, port)}/"


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback address. No name is resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_loopback_header(host_header: str) -> bool:
    """Return whether an HTTP Host header names loopback. A tunnel may have changed its port."""
    match = _HOST_HEADER.fullmatch(host_header)
    return match is not None and is_loopback(match["ipv6"] or match["name"])


def _join_host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
