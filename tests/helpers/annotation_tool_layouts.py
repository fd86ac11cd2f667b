"""Files as annotation tools export them, written without vda's code."""

import json

from tests.helpers.layouts import CARS, HEIGHT, ROWS, WIDTH, write_frames, write_lines


def write_json(path, content):
    return write_lines(path, json.dumps(content, indent=1))


def list_boxes(dataset):
    """Return (image name, class name or None, x1, y1, x2, y2, ignored) for each box."""
    columns = (
        dataset.image_indices,
        dataset.labels,
        dataset.boxes.round(2).tolist(),
        dataset.ignored,
    )
    return [
        (dataset[image].path.name, [*dataset.classes, None][label], *box, bool(ignored))
        for image, label, box, ignored in zip(*columns, strict=True)
    ]


def format_cvat_box(box, attributes='label="car"'):
    return '<box {} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(attributes, *box)


def format_cvat_image(name, *shapes, attributes=""):
    start = f'<image id="0" name="{name}" width="{WIDTH}" height="{HEIGHT}" {attributes}>'
    return "\n".join([start, *shapes, "</image>"])


def format_cvat_track(*shapes, attributes='label="car"'):
    """Each shape is a frame, a box and an outside flag."""
    boxes = [format_cvat_box(box, f'frame="{n}" outside="{outside}"') for n, box, outside in shapes]
    return "\n".join([f'<track id="0" {attributes}>', *boxes, "</track>"])


def format_cvat_task(size=3, start=0, step=1, mode="interpolation", extra=""):
    return (
        f"<task><size>{size}</size><mode>{mode}</mode><start_frame>{start}</start_frame>"
        f"<stop_frame>{start + (size - 1) * step}</stop_frame>"
        f"<frame_filter>step={step}</frame_filter>{extra}"
        f"<original_size><width>{WIDTH}</width><height>{HEIGHT}</height></original_size></task>"
    )


def write_cvat(path, *elements, meta=""):
    header = '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version>'
    return write_lines(path, f"{header}<meta>{meta}</meta>", *elements, "</annotations>")


def create_region(box, labels=("car",), **overrides):
    x1, y1, x2, y2 = box
    value = {
        "x": 100 * x1 / WIDTH,
        "y": 100 * y1 / HEIGHT,
        "width": 100 * (x2 - x1) / WIDTH,
        "height": 100 * (y2 - y1) / HEIGHT,
        "rectanglelabels": list(labels),
    }
    return create_result(value | overrides)


def create_result(value, **fields):
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    return {"from_name": "label", "to_name": "image", "value": value, **size, **fields}


def create_task(task_id, reference, *results, **fields):
    annotation = {"result": list(results), "was_cancelled": False}
    return {"id": task_id, "annotations": [annotation], "data": {"image": reference}, **fields}


def create_shape(kind, points, label="car", **fields):
    return {"label": label, "points": points, "shape_type": kind, **fields}


def write_labelme(path, *shapes, **fields):
    size = {"imageWidth": WIDTH, "imageHeight": HEIGHT}
    content = {"flags": {}, "shapes": shapes, "imagePath": f"{path.stem}.jpg", **size}
    return write_json(path, content | fields)


def write_cvat_images(root):
    files = write_frames(root / "images", "{}.jpg")
    images = (
        format_cvat_image(file.name, *map(format_cvat_box, cars))
        for file, cars in zip(files, CARS, strict=True)
    )
    return write_cvat(root / "annotations.xml", *images, meta=format_cvat_task(mode="annotation"))


def write_cvat_video(root):
    write_frames(root / "images", "frame_{:06}.PNG")
    tracks = (format_cvat_track((n, box, 0), (n + 1, box, 1)) for n, _, *box in ROWS)
    return write_cvat(root / "annotations.xml", *tracks, meta=format_cvat_task())


def write_label_studio(root):
    write_frames(root / "images", "{}.jpg")
    tasks = [
        create_task(n + 1, f"/data/upload/3/0a1b2c3d-{n}.jpg", *map(create_region, cars))
        for n, cars in enumerate(CARS)
    ]
    return write_json(root / "project-3.json", tasks)


def write_label_studio_minimal(root):
    write_frames(root / "images", "{}.jpg")
    size = {"original_width": WIDTH, "original_height": HEIGHT}
    records = [
        {"image": f"/data/local-files/?d=set%5Cimages%5C{n}.jpg", "id": n, "annotation_id": n}
        | ({"label": [create_region(box)["value"] | size for box in cars]} if cars else {})
        for n, cars in enumerate(CARS)
    ]
    return write_json(root / "project-3.json", records)


def write_labelme_json(root):
    write_frames(root / "images", "{}.jpg")
    for n, cars in enumerate(CARS):
        shapes = [create_shape("rectangle", [[x2, y1], [x1, y2]]) for x1, y1, x2, y2 in cars]
        write_labelme(root / f"annotations/{n}.json", *shapes, imagePath=f"..\\images\\{n}.jpg")
    return root / "annotations"


def format_labelme_object(box, extra=""):
    points = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x in box[::2] for y in box[1::2])
    return f"<object><name>car</name>{extra}<polygon>{points}</polygon></object>"


def write_labelme_xml(root):
    write_frames(root / "Images/default", "{}.jpg")
    size = f"<imagesize><nrows>{HEIGHT}</nrows><ncols>{WIDTH}</ncols></imagesize>"
    for n, cars in enumerate(CARS):
        lines = f"<annotation><filename>{n}.jpg</filename>{size}", *map(format_labelme_object, cars)
        write_lines(root / f"Annotations/default/{n}.xml", *lines, "</annotation>")
    return root / "Annotations"


def write_visdrone_images(root):
    write_frames(root / "images", "{}.jpg")
    for n, cars in enumerate(CARS):
        rows = (f"{x1},{y1},{x2 - x1},{y2 - y1},1,4,0,1," for x1, y1, x2, y2 in cars)
        write_lines(root / f"annotations/{n}.txt", *rows)
    return root / "annotations"


def write_visdrone_video(root):
    write_frames(root / "sequences/street", "{:07}.jpg", first_number=1)
    rows = (
        f"{frame + 1},{track},{x1},{y1},{x2 - x1},{y2 - y1},1,4,0,0"
        for frame, track, x1, y1, x2, y2 in ROWS
    )
    return write_lines(root / "annotations/street.txt", *rows)


# The format of each writer. It writes the scene in layouts.py, and returns the path of its labels.
WRITERS = {
    write_cvat_images: "CVAT",
    write_cvat_video: "CVAT",
    write_label_studio: "Label Studio",
    write_label_studio_minimal: "Label Studio",
    write_labelme_json: "LabelMe",
    write_labelme_xml: "LabelMe",
    write_visdrone_images: "VisDrone",
    write_visdrone_video: "VisDrone",
}
