"""One small scene, written in each dataset format without vda's code.

Each writer in LAYOUTS creates the scene below `root`, and returns `root`.
"""

import json

import cv2
import numpy as np

WIDTH, HEIGHT = 160, 120
# The cars of three frames, as x1 y1 x2 y2. The middle frame is empty.
CARS = [[(10, 20, 70, 64), (90, 50, 150, 110)], [], [(0, 0, 40, 48)]]
# One (frame, track, x1, y1, x2, y2) for each car.
ROWS = [(frame, track, *box) for frame, cars in enumerate(CARS) for track, box in enumerate(cars)]


def write_lines(path, *lines):
    """Write `lines` to `path`, creating its directory, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def write_image(path, pixels=None):
    """Write the BGR `pixels`, by default a grey image, to `path`, and return `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.full((HEIGHT, WIDTH, 3), 90, np.uint8) if pixels is None else pixels
    path.write_bytes(cv2.imencode(path.suffix, pixels)[1].tobytes())
    return path


def write_frames(directory, name_template, first_number=0):
    """Write one image for each frame of the scene, and return their paths."""
    numbers = range(first_number, first_number + len(CARS))
    return [write_image(directory / name_template.format(number)) for number in numbers]


def create_mask(regions, channels=1):
    """Return a (HEIGHT, WIDTH, channels) 16-bit mask, filled from (box, value) `regions`."""
    mask = np.zeros((HEIGHT, WIDTH, channels), np.uint16)
    for (x1, y1, x2, y2), value in regions:
        mask[y1:y2, x1:x2] = value
    return mask


def format_kitti_row(box, name="Car", truncation=0, occlusion=0):
    return f"{name} {truncation} {occlusion} -1.5 {' '.join(map(str, box))} 1 2 3 4 5 6 0.1"


def write_kitti_object(root):
    write_frames(root / "training/image_2", "{:06}.png")
    write_image(root / "testing/image_2/000000.png")
    for frame, cars in enumerate(CARS):
        write_lines(root / f"training/label_2/{frame:06}.txt", *map(format_kitti_row, cars))
    return root


def write_kitti_tracking(root, sequence="0000"):
    write_frames(root / "training/image_02" / sequence, "{:06}.png")
    rows = [f"{frame} {track} {format_kitti_row(box)}" for frame, track, *box in ROWS]
    write_lines(root / f"training/label_02/{sequence}.txt", *rows)
    return root


def write_vkitti1(root, scene="0001", variant="clone"):
    write_frames(root / "vkitti_1.3.1_rgb" / scene / variant, "{:05}.png")
    write_image(root / "vkitti_1.3.1_scenegt" / scene / variant / "00000.png")
    write_lines(
        root / f"vkitti_1.3.1_motgt/{scene}_{variant}.txt",
        "frame tid label truncated occluded alpha l t r b truncr occupr orig_label",
        *(
            f"{frame} {track} Car 0 0 1 {x1} {y1} {x2} {y2} 0 1 Car"
            for frame, track, x1, y1, x2, y2 in ROWS
        ),
    )
    return root


def write_vkitti2(root, scene="Scene01", variant="clone", images="", labels=""):
    for camera in 0, 1:
        write_frames(
            root / images / scene / variant / f"frames/rgb/Camera_{camera}", "rgb_{:05}.jpg"
        )
    write_image(root / images / scene / variant / "frames/depth/Camera_0/depth_00000.png")
    directory = root / labels / scene / variant
    write_lines(
        directory / "info.txt",
        "trackID label model color",
        "0 Car A Red",
        "1 Car B Red",
        "7 Van C Red",
    )
    write_lines(
        directory / "bbox.txt",
        "frame cameraID trackID left right top bottom number_pixels truncation_ratio "
        "occupancy_ratio isMoving",
        *(
            f"{frame} 0 {track} {x1} {x2} {y1} {y2} 900 0 0.8 False"
            for frame, track, x1, y1, x2, y2 in ROWS
        ),
        "1 1 7 5 55 6 66 900 0 0.8 True",
    )
    return root


def write_vkitti2_archives(root):
    return write_vkitti2(root, images="vkitti_2.0.3_rgb", labels="vkitti_2.0.3_textgt")


def write_synthia(root, view=""):
    write_frames(root / "RGB" / view, "{:07}.png")
    for frame, cars in enumerate(CARS):
        regions = [(box, (0, 976 + track, 8)) for track, box in enumerate(cars)]  # as BGR
        write_image(root / "GT/LABELS" / view / f"{frame:07}.png", create_mask(regions, 3))
    write_image(root / "GT/COLOR" / view / "0000000.png")
    return root


def write_synthia_seqs(root):
    for camera in "Left", "Right":
        write_synthia(root / "SYNTHIA-SEQS-01-DAWN", f"Stereo_{camera}/Omni_F")
    return root


def write_synthia_al(root):
    directory = root / "train/weather_0/01-12-2018"
    write_frames(directory / "RGB", "{:06}.png")
    for frame, cars in enumerate(CARS):
        write_lines(directory / f"labels_kitti/{frame:06}.txt", *map(format_kitti_row, cars))
    return root


def write_cityscapes(root, split="train", city="ulm"):
    stem = f"{split}/{city}/{city}_000000_{{:06}}"
    write_frames(root / "leftImg8bit", f"{stem}_leftImg8bit.png")
    for fog in "0.005", "0.01", "0.02":
        write_frames(root / "leftImg8bit_foggy", f"{stem}_leftImg8bit_foggy_beta_{fog}.png")
    for frame, cars in enumerate(CARS):
        mask = create_mask([(box, 26000 + track) for track, box in enumerate(cars)])
        write_image(root / "gtFine" / f"{stem.format(frame)}_gtFine_instanceIds.png", mask)
    return root


def write_sim10k(root):
    write_frames(root / "VOC2012/JPEGImages", "338464{}.jpg")
    for frame, cars in enumerate(CARS):
        objects = [
            "<object><name>car</name><pose>Left</pose><truncated>0</truncated><difficult>0"
            f"</difficult><bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax>"
            f"<ymax>{y2}</ymax></bndbox></object>"
            for x1, y1, x2, y2 in cars
        ]
        write_lines(
            root / f"VOC2012/Annotations/338464{frame}.xml",
            "<annotation>",
            *objects,
            "</annotation>",
        )
    return root


def create_bdd100k_frames():
    return [
        {
            "name": f"{frame}.jpg",
            "attributes": {"timeofday": "night" if frame else "daytime", "weather": "clear"},
            "labels": [
                {"category": "car", "box2d": {"x1": x1, "y1": y1, "x2": x2 - 1, "y2": y2 - 1}}
                for x1, y1, x2, y2 in cars
            ]
            + [{"category": "lane", "poly2d": []}],
        }
        for frame, cars in enumerate(CARS)
    ]


def write_bdd100k_images(root):
    for frame in range(len(CARS)):
        write_image(root / f"images/100k/val/{frame}.jpg", np.zeros((720, 1280), np.uint8))


def write_bdd100k(root):
    write_bdd100k_images(root)
    write_lines(root / "labels/det_20/det_val.json", json.dumps(create_bdd100k_frames()))
    return root


def write_bdd100k_per_image(root):
    write_bdd100k_images(root)
    for number, frame in enumerate(create_bdd100k_frames()):
        content = {"name": str(number), "frames": [{"objects": frame["labels"]}]}
        write_lines(root / f"labels/100k/val/{number}.json", json.dumps(content))
    return root


def write_mot(root, name="MOT17-02-FRCNN"):
    directory = root / "train" / name
    write_frames(directory / "img1", "{:06}.jpg", first_number=1)
    settings = "imDir=img1", "seqLength=3", f"imWidth={WIDTH}", f"imHeight={HEIGHT}"
    write_lines(directory / "seqinfo.ini", "[Sequence]", *settings)
    write_lines(
        directory / "gt/gt.txt",
        *(
            f"{frame + 1},{track + 1},{x1 + 1},{y1 + 1},{x2 - x1},{y2 - y1},1,3,1"
            for frame, track, x1, y1, x2, y2 in ROWS
        ),
    )
    return root


def write_yolo_labels(directory, polygons=False):
    for frame, cars in enumerate(CARS):
        rows = [
            (x1, y1, x2, y1, x1, y2)
            if polygons
            else ((x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1)
            for x1, y1, x2, y2 in cars
        ]
        normalized_rows = [np.reshape(row, (-1, 2)) / (WIDTH, HEIGHT) for row in rows]
        lines = [f"1 {' '.join(map(str, row.flat))}" for row in normalized_rows]
        if lines:
            write_lines(directory / f"{frame}.txt", *lines)


def write_ultralytics(root, split="train"):
    write_frames(root / "images" / split, "{}.jpg")
    write_yolo_labels(root / "labels" / split, polygons=True)
    splits = [f"{path.name}: images/{path.name}" for path in (root / "images").iterdir()]
    write_lines(
        root / "data.yaml", "path: /home/other/sets", *splits, "names:", "  0: bus", "  1: car"
    )
    return root


def write_roboflow(root):
    write_frames(root / "train/images", "{}.jpg")
    write_yolo_labels(root / "train/labels")
    write_lines(root / "data.yaml", "train: ../train/images", "nc: 2", "names: ['bus', 'car']")
    return root


def write_darknet(root):
    write_frames(root / "obj_train_data", "{}.jpg")
    write_yolo_labels(root / "obj_train_data")
    write_lines(
        root / "obj.data", "classes = 2", "train = data/train.txt", "names = data/obj.names"
    )
    write_lines(root / "obj.names", "bus", "car")
    write_lines(
        root / "train.txt", *(f"data/obj_train_data/{frame}.jpg" for frame in range(len(CARS)))
    )
    return root


def write_labelimg_yolo(root):
    write_frames(root, "{}.jpg")
    write_yolo_labels(root)
    write_lines(root / "classes.txt", "bus", "car")
    return root


# Each layout's writer, and the subpaths that must give the same scene as its root.
LAYOUTS = {
    write_kitti_object: ["training", "training/label_2", "training/image_2"],
    write_kitti_tracking: ["training/image_02/0000", "training/label_02/0000.txt"],
    write_vkitti1: [
        "vkitti_1.3.1_rgb/0001",
        "vkitti_1.3.1_motgt/0001_clone.txt",
        "vkitti_1.3.1_motgt",
    ],
    write_vkitti2: ["Scene01", "Scene01/clone", "Scene01/clone/frames/rgb/Camera_0"],
    write_vkitti2_archives: ["vkitti_2.0.3_rgb/Scene01/clone", "vkitti_2.0.3_textgt"],
    write_synthia: ["RGB", "GT/LABELS"],
    write_synthia_seqs: ["SYNTHIA-SEQS-01-DAWN", "SYNTHIA-SEQS-01-DAWN/RGB/Stereo_Right/Omni_F"],
    write_synthia_al: ["train", "train/weather_0/01-12-2018/RGB"],
    write_cityscapes: ["gtFine/train", "leftImg8bit/train/ulm", "leftImg8bit_foggy"],
    write_sim10k: ["VOC2012"],
    write_bdd100k: ["labels/det_20/det_val.json", "images/100k/val"],
    write_bdd100k_per_image: ["labels/100k/val"],
    write_mot: ["train", "train/MOT17-02-FRCNN", "train/MOT17-02-FRCNN/gt/gt.txt"],
    write_ultralytics: ["data.yaml", "images/train", "labels/train"],
    write_roboflow: ["train", "train/images"],
    write_darknet: ["obj.data", "train.txt", "obj_train_data"],
    write_labelimg_yolo: [],
}
