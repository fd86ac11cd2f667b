"""`vda detect`."""

from typing import Annotated, Any

from typer import Option

from vda.cli.common import (
    Classes,
    ClassNames,
    Device,
    Frames,
    Inputs,
    MinScore,
    Model,
    Output,
    Overwrite,
    Precision,
    Weights,
    parse_name_list,
)


def detect(
    model: Model,
    inputs: Inputs,
    output: Output,
    weights: Weights = "",
    class_names: ClassNames = "",
    classes: Classes = "",
    frames: Frames = "",
    min_score: MinScore = None,
    device: Device = "auto",
    precision: Precision = "auto",
    track: Annotated[bool, Option("--track", help="Also write tracks.txt.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Detect objects. Writes detections.json for images, or detections.txt for video."""
    from vda.data.camera_list import resolve_cameras
    from vda.data.frames import ALL_FRAMES, parse_frame_range

    options: dict[str, Any] = {
        "classes": parse_name_list(classes),
        "frames": parse_frame_range(frames) if frames else ALL_FRAMES,
        "min_score": min_score,
        "device": device,
        "precision": precision,
        "overwrite": overwrite,
        "weights": weights,
        "class_names": parse_name_list(class_names),
    }
    if cameras := resolve_cameras(inputs):
        from vda.serving.detect import detect_cameras

        detect_cameras(model, cameras, output, track, **options)
        print(f"Wrote {output / 'cameras'} and {output / 'report.html'}")
        return

    from vda.detection.detect import detect

    track_writer = None
    if track:
        from vda.video.tracking.files import TrackWriter

        track_writer = TrackWriter(output, overwrite)
    path = detect(model, inputs[0], output, follower=track_writer, **options)
    print(f"Wrote {path} and {track_writer.path}" if track_writer else f"Wrote {path}")
