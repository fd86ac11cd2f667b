"""Access control: the token, DNS rebinding, and requests from other origins.

There is no cookie, because a browser sends a host's cookies to all its ports, and adds them to
other origins' requests. The page keeps the token in web storage and sends it as a bearer token.
"""

import hashlib
import hmac
from collections.abc import Awaitable, Callable, Collection, MutableMapping
from typing import Any

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse

from vda.serving.page.address import TOKEN_VARIABLE, is_loopback_header

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Message, Receive, Send], Awaitable[None]]

SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # with no-referrer, a POST would have the Origin "null"
    "cache-control": "no-store",
}
_RAW_HEADERS = [(name.encode(), value.encode()) for name, value in SECURITY_HEADERS.items()]


class AccessControl:
    """ASGI middleware that rejects unauthorised requests, and adds `SECURITY_HEADERS`.

    Args:
        app: The application to protect.
        token: The bearer token that requests need, or None to accept only a loopback Host header.
        sign_in_page: The HTML of the 401 response for `/`.
        public_paths: Paths that need no token, and whose content is not confidential.
    """

    def __init__(
        self,
        app: Application,
        token: str | None,
        sign_in_page: bytes,
        public_paths: Collection[str],
    ) -> None:
        self._app, self._sign_in_page, self._public_paths = app, sign_in_page, public_paths
        self._token_digest = None if token is None else _compute_digest(token)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_RAW_HEADERS]
            await send(message)

        handler = self._check_request(Request(scope)) or self._app
        await handler(scope, receive, send_with_headers)

    def _check_request(self, request: Request) -> Response | None:
        """Return the response that rejects `request`, or None if it is allowed."""
        path = request.scope["path"]
        # A rebound name is a different origin, whose web storage does not have the token.
        if not (self._token_digest or is_loopback_header(request.headers.get("host", ""))):
            detail = f"a Host header other than loopback needs {TOKEN_VARIABLE} to be set"
            return JSONResponse({"detail": detail}, 403)
        if _is_cross_origin(request) and not (path == "/" and _is_top_level_navigation(request)):
            return JSONResponse({"detail": "cross-origin requests are not allowed"}, 403)
        if path in self._public_paths or self._is_authenticated(request):
            return None
        challenge = {"www-authenticate": 'Bearer realm="vda"'}
        if path == "/":
            return HTMLResponse(self._sign_in_page, 401, challenge)
        detail = f"expected the header 'Authorization: Bearer TOKEN', with {TOKEN_VARIABLE}'s value"
        return JSONResponse({"detail": detail}, 401, challenge)

    def _is_authenticated(self, request: Request) -> bool:
        if self._token_digest is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_equal = hmac.compare_digest(_compute_digest(token.strip()), self._token_digest)
        return is_equal and scheme.lower() == "bearer"


def _compute_digest(token: str) -> bytes:
    """Return a digest of `token`, so that the comparison time does not depend on its length."""
    return hashlib.sha256(token.encode()).digest()


def _is_cross_origin(request: Request) -> bool:
    """Return whether a browser sent `request` for another origin, such as another local port."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers send Sec-Fetch-Site only to HTTPS and loopback. Other clients send neither header.
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _is_top_level_navigation(request: Request) -> bool:
    return request.method == "GET" and request.headers.get("sec-fetch-dest") == "document"
