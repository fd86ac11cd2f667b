"""Simulated cameras at rtsp://127.0.0.1:PORT/N. Run it with the system Python, which has `gi`.

    /usr/bin/python3 rtsp_cameras.py CLIPS CAMERA_COUNT FRAME_RATE SECONDS_BETWEEN_FAULTS

CLIPS is a pickle of clips, each a list of H.264 access units that starts with a key frame. Every
camera loops the first clip. At each fault it disconnects, stalls, or changes to another clip. 0
seconds means no faults. The script prints the port, and then each fault.
"""

import itertools
import pickle
import random
import sys
import time
from pathlib import Path
from typing import Any

import gi

gi.require_versions({"Gst": "1.0", "GstRtspServer": "1.0"})
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

PIPELINE = (
    "( appsrc name=source format=time "
    "caps=video/x-h264,stream-format=byte-stream,alignment=au,framerate={rate}/1 "
    "! rtph264pay name=pay0 )"
)
STALL_SECONDS = 3, 8, 25  # the last is past a client's timeout


class SimulatedCamera:
    """The state of one camera, which persists across its connections."""

    def __init__(self, index: int) -> None:
        self._random = random.Random(index)
        self._clip = clips[0]
        self._schedule_fault()

    def _schedule_fault(self) -> None:
        delay = self._random.expovariate(1 / fault_seconds) if fault_seconds else float("inf")
        self._fault_time = time.monotonic() + delay

    def configure_media(self, _: Any, media: Any) -> None:
        """Feed `media`, which is a new connection's pipeline."""
        units, seconds = itertools.cycle(self._clip), 0.0

        def push_frame(source: Any, _: int) -> None:
            nonlocal units, seconds
            if time.monotonic() > self._fault_time:
                self._schedule_fault()
                fault = self._random.choice(["disconnect", "stall", "change"])
                print(fault, flush=True)
                if fault == "disconnect":
                    source.emit("end-of-stream")
                    return
                if fault == "stall":
                    seconds += self._random.choice(STALL_SECONDS)
                else:
                    self._clip = self._random.choice([c for c in clips if c is not self._clip])
                    units = itertools.cycle(self._clip)
            buffer = Gst.Buffer.new_wrapped(next(units))
            buffer.pts = buffer.dts = round(seconds * Gst.SECOND)
            seconds += 1 / frame_rate
            source.emit("push-buffer", buffer)

        media.get_element().get_by_name("source").connect("need-data", push_frame)


clips = pickle.loads(Path(sys.argv[1]).read_bytes())
camera_count, frame_rate, fault_seconds = map(int, sys.argv[2:])
Gst.init(None)
server = GstRtspServer.RTSPServer(address="127.0.0.1", service="0", backlog=camera_count)
for camera_index in range(camera_count):
    factory = GstRtspServer.RTSPMediaFactory()
    factory.set_launch(PIPELINE.format(rate=frame_rate))
    factory.connect("media-configure", SimulatedCamera(camera_index).configure_media)
    server.get_mount_points().add_factory(f"/{camera_index}", factory)
server.attach(None)
print(server.get_bound_port(), flush=True)
GLib.MainLoop().run()
