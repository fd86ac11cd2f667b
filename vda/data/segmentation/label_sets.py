"""The class names, ids and colours of public segmentation datasets."""

from collections.abc import Sequence

Colour = tuple[int, int, int]  # RGB


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(text.split(", "))


# Each tuple is indexed by the value in a mask.
CITYSCAPES_IDS = _split_names(
    "unlabeled, ego vehicle, rectification border, out of roi, static, dynamic, ground, road, "
    "sidewalk, parking, rail track, building, wall, fence, guard rail, bridge, tunnel, pole, "
    "polegroup, traffic light, traffic sign, vegetation, terrain, sky, person, rider, car, truck, "
    "bus, caravan, trailer, train, motorcycle, bicycle, "
    "license plate"  # only GTA5 uses this id
)
SYNTHIA_RAND_IDS = _split_names(
    "void, sky, building, road, sidewalk, fence, vegetation, pole, car, traffic sign, person, "
    "bicycle, motorcycle, parking slot, road work, traffic light, terrain, rider, truck, bus, "
    "train, wall, lane marking"
)
SYNTHIA_SEQS_IDS = *SYNTHIA_RAND_IDS[:12], "lane marking", "void", "void", "traffic light"
CAMVID_IDS = _split_names(
    "sky, building, pole, road, sidewalk, vegetation, sign, fence, car, person, bicyclist, void"
)

# The 19 evaluated classes, in the order of their train ids.
CITYSCAPES_COLOURS: dict[str, Colour] = {
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "building": (70, 70, 70),
    "wall": (102, 102, 156),
    "fence": (190, 153, 153),
    "pole": (153, 153, 153),
    "traffic light": (250, 170, 30),
    "traffic sign": (220, 220, 0),
    "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152),
    "sky": (70, 130, 180),
    "person": (220, 20, 60),
    "rider": (255, 0, 0),
    "car": (0, 0, 142),
    "truck": (0, 0, 70),
    "bus": (0, 60, 100),
    "train": (0, 80, 100),
    "motorcycle": (0, 0, 230),
    "bicycle": (119, 11, 32),
}
CITYSCAPES_19 = tuple(CITYSCAPES_COLOURS)
# SYNTHIA lacks three classes, and papers also report a mean without three more.
CITYSCAPES_16 = tuple(name for name in CITYSCAPES_19 if name not in ("terrain", "truck", "train"))
CITYSCAPES_13 = tuple(name for name in CITYSCAPES_16 if name not in ("wall", "fence", "pole"))
CLASS_SETS = {
    "cityscapes19": CITYSCAPES_19,
    "cityscapes16": CITYSCAPES_16,
    "cityscapes13": CITYSCAPES_13,
}

VIRTUAL_KITTI_2_COLOURS: dict[Colour, str] = {
    (210, 0, 200): "terrain",
    (90, 200, 255): "sky",
    (0, 199, 0): "tree",
    (90, 240, 0): "vegetation",
    (140, 140, 140): "building",
    (100, 60, 100): "road",
    (250, 100, 255): "guard rail",
    (255, 255, 0): "traffic sign",
    (200, 200, 0): "traffic light",
    (255, 130, 0): "pole",
    (80, 80, 80): "misc",
    (160, 60, 60): "truck",
    (255, 127, 80): "car",
    (0, 139, 139): "van",
    (0, 0, 0): "undefined",
}

# The usual grouping of CamVid's 32 original classes into 11. The others are void.
CAMVID_GROUPS = {
    original_name: name
    for name, original_names in {
        "sky": "Sky",
        "building": "Archway Bridge Building Tunnel Wall",
        "pole": "Column_Pole TrafficCone",
        "road": "Road LaneMkgsDriv LaneMkgsNonDriv",
        "sidewalk": "Sidewalk ParkingBlock RoadShoulder",
        "vegetation": "Tree VegetationMisc",
        "sign": "SignSymbol Misc_Text TrafficLight",
        "fence": "Fence",
        "car": "Car SUVPickupTruck Truck_Bus Train OtherMoving",
        "person": "Pedestrian Child CartLuggagePram Animal",
        "bicyclist": "Bicyclist MotorcycleScooter",
    }.items()
    for original_name in original_names.split()
}

# A class with one of these names is trained or scored only if it is requested.
VOID_NAMES = "void", "unlabeled", "unlabelled", "undefined", "ignore", "ignored"


def expand_class_sets(names: Sequence[str]) -> tuple[str, ...]:
    """Return `names` with each key of CLASS_SETS replaced by its classes."""
    return tuple(member for name in names for member in CLASS_SETS.get(name.casefold(), (name,)))
