"""Simulated cameras at http://127.0.0.1:PORT/N, for a machine without GStreamer.

    python http_cameras.py CLIPS FRAME_RATE

Each loops the first clip of CLIPS, which is as for rtsp_cameras.py. The script prints the port.
"""

import itertools
import pickle
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class CameraHandler(BaseHTTPRequestHandler):
    """Sends raw H.264 in real time."""

    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()
        start_time = time.monotonic()
        with suppress(ConnectionError):
            for index, unit in enumerate(itertools.cycle(clip)):
                time.sleep(max(0, start_time + index / frame_rate - time.monotonic()))
                self.wfile.write(unit)


clip, frame_rate = pickle.loads(Path(sys.argv[1]).read_bytes())[0], int(sys.argv[2])
ThreadingHTTPServer.request_queue_size = 256
with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
    print(server.server_port, flush=True)
    server.serve_forever()
