"""`vda evaluate`."""

import json
from typing import Annotated

from typer import Argument, Option

from vda.cli.common import AsJson, parse_name_list
from vda.errors import UserError


def evaluate(
    labels: Annotated[str, Argument(help="A labelled dataset in any format.")],
    detections: Annotated[
        str,
        Argument(
            help="A detections.json or detections.txt, COCO results, tracks, or the output "
            "directory of vda segment."
        ),
    ],
    metric: Annotated[
        str, Option(metavar="a,b", help="Any of coco, voc, voc07 and kitti; tracking; or miou.")
    ] = "",
    classes: Annotated[
        str, Option(metavar="a,b", help="Score only these. Names a detections.txt's classes.")
    ] = "",
    frames: Annotated[
        str, Option(metavar="FIRST:LAST[:STEP]", help="Score only these, as in vda detect.")
    ] = "",
    class_map: Annotated[
        str, Option(metavar="old=new,...", help="Rename classes in both before matching them.")
    ] = "",
    as_json: AsJson = False,
) -> None:
    """Score detections, tracks or masks. Prints AP; HOTA, MOTA and IDF1; or mIoU."""
    from vda.data.frames import ALL_FRAMES, parse_frame_range
    from vda.evaluation import average_precision, segmentation, tracking

    pairs = [pair.split("=") for pair in parse_name_list(class_map)]
    if any(len(pair) != 2 for pair in pairs):
        raise UserError(
            f"--class-map {class_map}: expected old=new,old=new. Put a pair that contains a comma "
            """in double quotes, as in '"car, van=vehicle",bike=bicycle'."""
        )
    new_names = {old.strip(): new.strip() for old, new in pairs}
    frame_range = parse_frame_range(frames) if frames else ALL_FRAMES
    class_names = parse_name_list(classes)
    if metric.lower() == "miou" or (not metric and segmentation.has_predicted_masks(detections)):
        if frames:
            raise UserError("--frames does not apply to masks. Every labelled image is scored.")
        metrics = segmentation.evaluate_masks(labels, detections, new_names, class_names)
        table = segmentation.format_iou_table(metrics)
    elif metric == "tracking" or (not metric and tracking.has_track_ids(labels, detections)):
        metrics = tracking.evaluate_tracks(labels, detections, new_names, class_names, frame_range)
        table = tracking.format_tracking_table(metrics)
    else:
        metric_names = parse_name_list(metric or "coco")
        metrics = average_precision.evaluate(
            labels, detections, new_names, metric_names, class_names, frame_range
        )
        table = average_precision.format_metrics_table(metrics)
    print(json.dumps(metrics, indent=2) if as_json else table)
