"""The HTTP routes of `--serve`."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Sequence
from importlib.resources import files
from typing import Annotated, Any, Literal

from fastapi import Body, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client.exposition import choose_encoder

from vda.errors import UserError
from vda.serving.page.access import AccessControl, Application
from vda.serving.page.monitoring import DOWN_STATES, check_health, create_registry
from vda.serving.page.previews import PreviewEncoder, PreviewRequest
from vda.serving.page.serialization import replace_surrogates, serialize_result, serialize_status
from vda.serving.status import CameraController, CameraStatus

POLL_SECONDS = 0.05  # the interval at which /detections reads new results
MAX_PREVIEW_COUNT = 1000  # per request
# The types are listed because `mimetypes` reads them from the Windows registry.
STATIC_FILE_TYPES = {
    "page.js": "text/javascript",
    "tile.js": "text/javascript",
    "page.css": "text/css",
    "icon.svg": "image/svg+xml",
}

CameraNames = Annotated[list[str] | None, Query(alias="camera")]


def create_app(
    controller: CameraController, token: str | None, stop_event: threading.Event
) -> Application:
    """Return the ASGI application.

    Args:
        controller: The cameras to show and control.
        token: The bearer token that requests need, or None to serve only loopback host names.
        stop_event: Once it is set, each open stream sends the remaining results and ends.
    """
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # no schema, and so no /docs
    static_directory = files("vda.serving.page") / "static"
    page = (static_directory / "index.html").read_bytes()
    static_files = {name: (static_directory / name).read_bytes() for name in STATIC_FILE_TYPES}
    encoder, registry = PreviewEncoder(controller), create_registry(controller)

    def select_statuses(names: Sequence[str] | None) -> list[CameraStatus]:
        statuses = {status.name: status for status in controller.list_statuses()}
        for name in names or ():
            if name not in statuses:
                raise HTTPException(404, f"no camera is named {name!r}")
        return [statuses[name] for name in names or statuses]

    @app.api_route("/", methods=["GET", "HEAD"])
    async def get_page() -> Response:
        return Response(page, media_type="text/html")

    @app.get("/static/{name}")
    async def get_static_file(name: str) -> Response:
        if name not in static_files:
            raise HTTPException(404)
        return Response(static_files[name], media_type=STATIC_FILE_TYPES[name])

    @app.get("/status")
    def get_status(
        names: CameraNames = None, events: Annotated[int | None, Query(ge=0)] = None
    ) -> Response:
        statuses = select_statuses(names)
        cameras = [serialize_status(status, events) for status in statuses]
        return JSONResponse({"health": check_health(statuses), "cameras": cameras})

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    def get_health(names: CameraNames = None, strict: bool = False) -> Response:
        statuses = select_statuses(names)
        health = check_health(statuses)
        down = {
            replace_surrogates(status.name): status.state
            for status in statuses
            if status.state in DOWN_STATES
        }
        is_passing = health == "ok" or (health == "degraded" and not strict)
        return JSONResponse({"health": health, "down": down}, 200 if is_passing else 503)

    @app.get("/metrics")
    def get_metrics(request: Request) -> Response:
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": content_type})

    @app.get("/detections")
    def stream_detections(
        request: Request,
        names: CameraNames = None,
        min_score: Annotated[float, Query(ge=0, le=1)] = 0,
    ) -> Response:
        select_statuses(names)

        async def generate_lines(cursor: Any) -> AsyncIterator[str]:
            is_last = False
            while not (is_last or await request.is_disconnected()):
                await asyncio.sleep(POLL_SECONDS)
                is_last = stop_event.is_set()
                results, cursor = controller.list_results(cursor)
                if lines := [
                    json.dumps(serialize_result(result, min_score), separators=(",", ":")) + "\n"
                    for result in results
                    if not names or result.camera in names
                ]:
                    yield "".join(lines)

        # The cursor precedes the response's headers, so a client misses nothing after them.
        return StreamingResponse(
            generate_lines(controller.list_results()[1]),
            media_type="application/x-ndjson",
            headers={"x-accel-buffering": "no"},  # or nginx would delay the lines
        )

    @app.post("/previews")
    async def get_previews(
        requests: Annotated[list[PreviewRequest], Body(max_length=MAX_PREVIEW_COUNT)],
    ) -> Response:
        return JSONResponse(await encoder.encode_previews(requests))

    @app.get("/cameras/{name}")
    def get_camera(name: str) -> Response:
        return JSONResponse(serialize_status(select_statuses([name])[0]))

    @app.get("/cameras/{name}/frame.jpg")
    async def get_snapshot(name: str) -> Response:
        try:
            jpeg = await encoder.encode_snapshot(name)
        except KeyError:
            raise HTTPException(404, f"no camera is named {name!r}") from None
        if jpeg is None:
            raise HTTPException(503, f"the camera {name!r} has not delivered a frame")
        return Response(jpeg, media_type="image/jpeg")

    @app.post("/cameras/{name}/{action}")
    def control_camera(name: str, action: Literal["pause", "continue", "rollback"]) -> Response:
        [status] = select_statuses([name])
        if status.learning == "off" and not (action == "rollback" and status.serving_model):
            raise HTTPException(409, f"adaptation is off for the camera {name!r}")
        try:
            if action == "rollback":
                controller.roll_back(name)
            else:
                controller.set_paused(name, action == "pause")
        except UserError as error:
            raise HTTPException(409, replace_surrogates(str(error))) from None
        return get_camera(name)

    return AccessControl(app, token, page, {f"/static/{name}" for name in static_files})
