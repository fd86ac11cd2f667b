"""Finding the train, val and test splits of a dataset in its directory names and list files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vda.data.image_lists import ImageIndex, find_voc_roots
from vda.data.images import find_files

HELD_OUT = "val", "test"  # in the order of preference for testing
UNASSIGNED = "unassigned"  # in no split directory or list, and used for training
UNLISTED = "unlisted"  # in no list of a dataset that lists its training images

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validate", "validation", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
    "trainval": "trainval",
}
_SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(_SPLIT_OF_WORD)})(?=[^a-z]|$|set|data|im)")
# What may surround that word in a split's name, as in val2017, test-dev, trainA or train_images.
_QUALIFIERS = re.compile(
    r"([\W\d_]|images?|imgs?|frames|set|data|(auto)?split|dev|challenge|[abk])*"
)

SplitMasks = dict[str, NDArray[np.bool_]]


def normalize_split(name: str) -> str:
    """Return the standard spelling of a split, such as val for Validation; else casefold `name`."""
    return _SPLIT_OF_WORD.get(name.casefold(), name.casefold())


def find_split_word(name: str) -> str | None:
    """Return the split of the last split word in `name`, whatever else `name` contains."""
    words = _SPLIT_WORD.findall(name.casefold())
    return _SPLIT_OF_WORD[words[-1]] if words else None


def classify_split_names(names: Iterable[str]) -> dict[str, str]:
    """Return the split of each of the sibling `names` that denotes one.

    A name with other words, such as foggy_val, does so only beside one that differs in the split
    word alone, such as foggy_train. Thus train_station is no split.
    """
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name in names:
        if words := list(_SPLIT_WORD.finditer(folded := name.casefold())):
            word = words[-1]
            groups[folded[: word.start()], folded[word.end() :]][name] = _SPLIT_OF_WORD[word[0]]
    return {
        name: split
        for affixes, group in groups.items()
        if len(set(group.values())) > 1 or _QUALIFIERS.fullmatch("".join(affixes))
        for name, split in group.items()
    }


def find_split_directories(directory: Path) -> dict[Path, str]:
    """Return the split of each subdirectory of `directory` that is named after one."""
    names = sorted(path.name for path in directory.glob("*/") if not path.name.startswith("."))
    splits = classify_split_names(name for name in names if (directory / name).is_dir())
    return {directory / name: split for name, split in splits.items()}


def find_split_lists(root: Path) -> dict[str, Path]:
    """Return each split's list of images, such as ImageSets/Main/val.txt or val.txt in `root`."""
    for directory in root / "ImageSets/Main", root / "ImageSets", root:
        lists: dict[str, Path] = {}
        files = find_files(directory, {".txt"}, deep=False)
        for file in sorted((file for file in files if _is_split_list(file)), key=len):
            lists.setdefault(find_split_word(Path(file).stem) or "", Path(file))
        if lists:
            return lists
    return {}


def _is_split_list(file: str) -> bool:
    """Whether `file` is named after a split alone, unlike VOC's class lists (car_train.txt)."""
    return bool(classify_split_names([file[file.rfind("/") + 1 : file.rfind(".")]]))


def assign_splits(files: Sequence[str], root: Path) -> SplitMasks:
    """Return a mask over `files`, which lie below `root`, for each split that has any of them.

    Directory names are used if they include a held-out split, and otherwise list files are. The
    result is empty if neither defines a split.
    """
    masks = _assign_by_directory(files, root)
    if not masks.keys() & set(HELD_OUT):
        masks = _assign_by_list(files, root)
    return masks if masks.keys() - {UNASSIGNED} else {}


def _assign_by_directory(files: Sequence[str], root: Path) -> SplitMasks:
    prefix = f"{root.as_posix()}/"
    directories = [file[: file.rfind("/") + 1] for file in files]
    components = {
        directory: tuple(directory[len(prefix) :].split("/")[:-1])
        for directory in set(directories)
        if directory.startswith(prefix)
    }
    children = defaultdict(set)
    for names in components.values():
        for depth, name in enumerate(names):
            children[names[:depth]].add(name)
    child_splits = {parent: classify_split_names(names) for parent, names in children.items()}
    directory_splits = {}
    for directory, names in components.items():
        splits = [child_splits[names[:depth]].get(name) for depth, name in enumerate(names)]
        # A held-out name has priority, as in training/val/, or test/train/ where train is a class.
        ranked = [*(split for split in splits if split in HELD_OUT), *filter(None, splits)]
        directory_splits[directory] = ranked[0].replace("trainval", "train") if ranked else None
    file_splits = np.array([directory_splits.get(name) or UNASSIGNED for name in directories])
    return {split: file_splits == split for split in np.unique(file_splits).tolist()}


def _assign_by_list(files: Sequence[str], root: Path) -> SplitMasks:
    masks: SplitMasks = defaultdict(lambda: np.zeros(len(files), bool))
    remainder = np.full(len(files), UNASSIGNED)
    for list_root in find_voc_roots(root) or _find_list_root(root):
        if not (lists := find_split_lists(list_root)):
            continue
        if (list_root / "testing").is_dir():  # KITTI numbers both training/ and testing/ from 0
            lists.pop("test", None)
        index = ImageIndex(files, list_root)
        listed = {split: index.match_known(path) for split, path in lists.items()}
        listed = {split: mask for split, mask in listed.items() if mask.any()}
        if training := [listed[split] for split in ("train", "trainval") if split in listed]:
            remainder[index.indices] = UNLISTED
            held_out = [listed[split] for split in HELD_OUT if split in listed]
            if "train" not in listed:
                listed["train"] = training[0]
                if held_out and (difference := training[0] & ~held_out[0]).any():
                    listed["train"] = difference
        for split, mask in listed.items():
            masks[split] |= mask
    assigned = np.any([np.zeros(len(files), bool), *masks.values()], axis=0)
    for split in UNASSIGNED, UNLISTED:
        masks[split] = ~assigned & (remainder == split)
    return {split: mask for split, mask in masks.items() if mask.any()}


def _find_list_root(root: Path) -> list[Path]:
    """Return the directory whose lists cover `root`: itself, or one just above it."""
    for directory in root, *root.parents[:2]:
        is_near = directory == root or (directory == root.parent and root.name.lower() == "images")
        if (is_near or (directory / "ImageSets").is_dir()) and find_split_lists(directory):
            return [directory]
        if directory.name != "training" and classify_split_names([directory.name]):
            break  # `root` is one split already, unless it is KITTI's labelled half
    return []
