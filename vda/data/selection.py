"""Selecting a subset of a dataset with a query, as in `vkitti2?scene=1,2&variant!=fog`."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from vda.data.classes import format_names
from vda.data.image_lists import ImageIndex, find_voc_roots
from vda.data.splits import HELD_OUT, UNASSIGNED, UNLISTED, assign_splits, normalize_split
from vda.errors import UserError

log = logging.getLogger(__name__)

MAX_VALUES_IN_MESSAGE = 60


class _Condition(NamedTuple):
    key: str
    is_inclusion: bool  # true for KEY=a,b and false for KEY!=a,b
    values: list[str]


class Selection:
    """A parsed query: conditions of the form KEY=a,b or KEY!=a,b, all of which must hold.

    Args:
        subject: The dataset's name, for messages.
        query: The conditions, joined by "&". It may be empty.

    Attributes:
        choices: For each key that has been resolved, its values and whether each was selected.
    """

    def __init__(self, subject: str, query: str) -> None:
        self.subject = subject
        self.choices: dict[str, dict[str, bool]] = {}
        self._deferred_splits: Sequence[str] | None = None
        self._conditions: list[_Condition] = []
        self._raw_values: dict[str, str] = {}  # the text after KEY=, not split at commas
        for text in filter(None, query.split("&")):
            match = re.fullmatch(r"\s*(\w+)\s*(!?)=(.*)", text)
            values = [value.strip() for value in match[3].split(",")] if match else []
            if not match or not all(values):
                raise UserError(f"{subject}: expected KEY=a,b or KEY!=a,b, not {text!r}")
            key, is_inclusion = match[1].lower(), not match[2]
            self._conditions.append(_Condition(key, is_inclusion, values))
            if is_inclusion:
                self._raw_values[key] = match[3].strip()

    def __contains__(self, key: str) -> bool:
        return bool(self._get_conditions(key))

    @property
    def has_image_list(self) -> bool:
        """Whether the query has a `list=` condition, which names the images to include."""
        return any(condition.is_inclusion for condition in self._get_conditions("list"))

    def require_keys(self, valid_keys: Iterable[str]) -> None:
        """Raise a UserError if the query has a key that is not in `valid_keys`."""
        valid_keys = list(dict.fromkeys(valid_keys))
        for key, _, _ in self._conditions:
            if key not in valid_keys:
                raise UserError(
                    f"{self.subject}: unknown key {key!r}. It has {format_names(valid_keys)}."
                )

    def choose(self, key: str, values: Iterable[str], preferred: Sequence[str] = ()) -> set[str]:
        """Return the values of `key` that the query selects, and record them in `choices`.

        Args:
            key: The key to resolve, such as "scene".
            values: The values that the dataset has for `key`.
            preferred: Defaults in order of preference. If the query does not mention `key`, the
                first one in `values` is selected. Without defaults, all values are.

        Raises:
            UserError: If the query names an unknown value, or no default is available.
        """
        available = sorted(set(values))
        selected = set(available)
        for condition in self._get_conditions(key):
            matches = self._match_condition(condition, available)
            selected = selected & matches if condition.is_inclusion else selected - matches
        if preferred and key not in self and len(available) > 1:
            default_matches = (_match_values(name, available) for name in preferred)
            selected = set(next(filter(None, default_matches), ()))
            names = format_names(available)
            if not selected:
                raise UserError(f"{self.subject}: add ?{key}= with some of {names}")
            log.info("%s: taking %s=%s of %s", self.subject, key, min(selected), names)
        self.choices.setdefault(key, {}).update({value: value in selected for value in available})
        return selected

    def get_number(self, key: str, default: float) -> float:
        """Return the numeric reader option `key`, such as min_height, or else `default`."""
        if not (conditions := self._get_conditions(key)):
            return default
        _, is_inclusion, values = conditions[-1]
        if not (is_inclusion and re.fullmatch(r"\d*\.?\d+", ",".join(values))):
            raise UserError(f"{self.subject}: expected one number, as in {key}={default}")
        return float(values[0])

    def get_text(self, key: str) -> str | None:
        """Return the string reader option `key`, such as a path, or None if it is not set."""
        if key in self and key not in self._raw_values:
            raise UserError(f"{self.subject}: expected {key}=, not {key}!=")
        return self._raw_values.get(key)

    def defer_split(self, preferred: Sequence[str]) -> None:
        """Have `select_images` resolve the split, by default the first of `preferred`, or all."""
        self._deferred_splits = preferred

    def select_images(self, files: Sequence[str], path: Path) -> NDArray[np.bool_]:
        """Apply the `list` conditions, and any deferred split, to individual images.

        Args:
            files: The dataset's image paths.
            path: The dataset's path, near which list files are searched for.

        Returns:
            A (len(files),) mask of the selected images.
        """
        keep_mask = self._apply_lists(files, path)
        preferred, is_explicit = self._deferred_splits, "split" in self
        if preferred is None or (self.has_image_list and not is_explicit):
            return keep_mask
        try:
            masks = assign_splits(files, path) if path.is_dir() else {}
        except UserError:  # an unreadable list matters only if a split has to be selected
            if preferred or is_explicit:
                raise
            return keep_mask
        if not is_explicit:  # `list!=` may have excluded a whole split
            masks = {split: mask for split, mask in masks.items() if (mask & keep_mask).any()}
            if masks.keys().isdisjoint((*HELD_OUT, UNLISTED)):
                return keep_mask

        is_training = bool(preferred) and preferred[0] not in HELD_OUT
        fallback = UNASSIGNED if is_training else UNLISTED
        self.choices.pop("split", None)
        splits = self.choose("split", masks, (*preferred, fallback) if preferred else ())
        if is_training and not is_explicit and UNASSIGNED in masks:
            splits.add(UNASSIGNED)
            self.choices["split"][UNASSIGNED] = True
        split_mask = np.zeros(len(files), bool)
        for split in splits:
            split_mask |= masks[split]
        keep_mask &= split_mask
        if not keep_mask.all():
            log.info("%s: left out %d images of other splits", self.subject, (~keep_mask).sum())
        return keep_mask

    def _apply_lists(self, files: Sequence[str], dataset_path: Path) -> NDArray[np.bool_]:
        """Return a mask of the `files` that satisfy every `list` condition."""
        keep_mask = np.ones(len(files), bool)
        for _, is_inclusion, names in self._get_conditions("list"):
            is_listed = np.zeros(len(files), bool)
            for name in names:
                for list_file, root in self._find_lists(name, dataset_path):
                    index = ImageIndex(files, root)
                    if index.indices:  # a VOC year that `year=` excludes has no images
                        is_listed |= index.match_all(list_file)
            keep_mask &= is_listed == is_inclusion
        return keep_mask

    def _find_lists(self, name: str, dataset_path: Path) -> list[tuple[Path, Path | None]]:
        """Return one list for all images, or each VOC year's list with that year's directory."""
        is_absolute = Path(name).expanduser().is_absolute()
        year_lists: list[tuple[Path, Path | None]] = [
            (list_file, root)
            for root in find_voc_roots(dataset_path)
            if (list_file := _find_list(name, [root])) and not is_absolute
        ]
        if year_lists and not _find_list(name, [dataset_path]):
            return year_lists
        if list_file := _find_list(name, [dataset_path, *dataset_path.parents[:2], Path()]):
            return [(list_file, None)]
        raise UserError(f"{self.subject}: found no list file {name} beside it or in ImageSets/")

    def _match_condition(self, condition: _Condition, available: Sequence[str]) -> set[str]:
        """Return the `available` values that `condition` names, each name matching at least one."""
        all_matches: set[str] = set()
        for name in condition.values:
            if not (matches := _match_values(name, available)):
                names = format_names(available[:MAX_VALUES_IN_MESSAGE])
                raise UserError(f"{self.subject}: has no {condition.key} {name!r}. It has {names}.")
            all_matches.update(matches)
        return all_matches

    def _get_conditions(self, key: str) -> list[_Condition]:
        return [condition for condition in self._conditions if condition.key == key]


def _find_list(name: str, roots: Sequence[Path]) -> Path | None:
    candidates = (
        root / subdirectory / Path(f"{name}{suffix}").expanduser()
        for root in roots
        for subdirectory in ("", "ImageSets", "ImageSets/Main")
        for suffix in ("", ".txt")
    )
    return next(filter(Path.is_file, candidates), None)


def _match_values(name: str, values: Sequence[str]) -> list[str]:
    """Return the `values` equal to `name`, ignoring case. Failing that, 1 matches Scene01."""
    exact_matches = [value for value in values if normalize_split(value) == normalize_split(name)]
    if exact_matches or not name.isdecimal():
        return exact_matches
    return [value for value in values if re.search(rf"(?<![\d.])0*{int(name)}$", value)]
