"""Run the live page's HTTP server in a thread."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from vda.serving.page.address import TOKEN_VARIABLE, ServerAddress
from vda.serving.page.app import create_app
from vda.serving.status import CameraController

__all__ = ["ServerAddress", "serve_page"]

log = logging.getLogger(__name__)

DRAIN_SECONDS = 0.5  # how long open connections may take to finish at shutdown
JOIN_TIMEOUT_SECONDS = 3.0


class _Server(uvicorn.Server):
    """A server whose shutdown does not wait for a client that has stopped reading or sending."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(DRAIN_SECONDS, self._abort_connections)
        await super().shutdown(sockets)

    def _abort_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@contextmanager
def serve_page(controller: CameraController, address: ServerAddress) -> Iterator[str]:
    """Serve the live page of `controller` on `address` within the block, and yield its URL.

    The URL ends in a slash. An address that cannot be bound raises a UserError.
    """
    stop_event = threading.Event()
    config = uvicorn.Config(
        create_app(controller, address.token, stop_event),
        interface="asgi3",
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,  # leave the process's logging as it is
        access_log=False,
        proxy_headers=False,
        server_header=False,
    )
    config.load()
    server = _Server(config)
    with address.create_listener() as listener:
        # asyncio sets this only if the socket was created with IPPROTO_TCP. Connections inherit it.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = address.format_url(listener.getsockname()[1])
        # uvicorn installs signal handlers only in the main thread.
        thread = threading.Thread(target=server.run, args=([listener],), name="page", daemon=True)
        thread.start()
        try:
            log.info("Live page: %s", url)
            if address.token:
                log.info("It listens on %s, and asks for %s.", address.host, TOKEN_VARIABLE)
            yield url
        finally:
            stop_event.set()
            server.should_exit = True
            thread.join(JOIN_TIMEOUT_SECONDS)
