"""Labels as files spell them: missing values, and several spellings of one class."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vda.data.samples.base import Samples
from vda.errors import UserError

log = logging.getLogger(__name__)

# Written for a missing value by NumPy, pandas, spreadsheets and MySQL, and never a class.
MISSING_VALUES = {"nan", "NaN", "<NA>", "#N/A", "#NV", "#NULL!", "#VALUE!", "#REF!", "\\N"}
# Keys that mean a missing label unless the source has such a class, as NA may be a region.
PLACEHOLDER_KEYS = {"na", "n/a", "null", "?", "-1"}
# Common class names, which mean a missing label only in a target whose source lacks them.
TARGET_PLACEHOLDER_KEYS = {*PLACEHOLDER_KEYS, "none", "nan", "-", "unlabeled", "unlabelled"}
MAX_CASE_SENSITIVE_LENGTH = 2  # letters, elements and genotypes differ by case alone
MAX_CLASS_SIZE_RATIO = 2  # between a class named like a placeholder and the other classes

# 1.0, 1,0 and numpy.savetxt's 1.000000000000000000e+00
_FLOAT_SPELLING = re.compile(r"-?\d+(\.0+|,0{1,2})|-?\d\.\d+[eE]\+0\d")
_INTEGER = re.compile(r"[-+]?\d{1,18}")


def normalize_label(value: object) -> str:
    """Return `value` as text, so that 1, 1.0 and " 1" are one class. A missing value gives ""."""
    text = (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
    if _FLOAT_SPELLING.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return re.split("[.,]", text)[0] if "+" not in text else str(int(number))
    return "" if text in MISSING_VALUES else unicodedata.normalize("NFC", text)


def compute_label_key(label: str) -> str:
    """Return what the spellings of a class share: no case, final period or leading zeros."""
    text = unicodedata.normalize("NFKC", normalize_label(label) or label).strip("\0")
    return str(int(text)) if _INTEGER.fullmatch(text) else text.casefold().removesuffix(".")


def match_labels(labels: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Return `labels` as `classes` spell them. A placeholder that is no class becomes ""."""
    spellings: dict[str, list[str]] = {}
    for name in classes:
        spellings.setdefault(compute_label_key(name), []).append(name)
    matches = {"": ""}
    for label in set(labels) - {""}:
        key = compute_label_key(label)
        candidates = spellings.get(key, [""] if key in TARGET_PLACEHOLDER_KEYS else [])
        matches[label] = candidates[0] if len(candidates) == 1 else label
    return [matches[label] for label in labels]


def unify_labels(sources: Sequence[Samples]) -> list[Samples]:
    """Return the training sets `sources`, with each class in its most frequent spelling.

    Raises:
        UserError: If a sample has no label, or a placeholder for a missing one.
    """
    for source in sources:
        source.require_labels()
    counts = Counter(label for source in sources for label in source.labels)
    spellings: dict[str, str] = {}
    new_labels = {}
    for label, _ in counts.most_common():
        key = compute_label_key(label)
        is_case_sensitive = key.isalpha() and len(label) <= MAX_CASE_SENSITIVE_LENGTH
        new_labels[label] = label if is_case_sensitive else spellings.setdefault(key, label)
        if new_labels[label] != label:
            log.info("Reading the label %r as %r", label, new_labels[label])
    sources = [replace(s, labels=[new_labels[label] for label in s.labels]) for s in sources]
    counts = Counter(label for source in sources for label in source.labels)
    for label in counts:
        if compute_label_key(label) in PLACEHOLDER_KEYS:
            _check_placeholder_class(label, counts, next(s for s in sources if label in s.labels))
    return sources


def _check_placeholder_class(label: str, counts: Counter[str], source: Samples) -> None:
    """Raise a UserError unless the other classes in `counts` show that `label` is a class."""
    others = {name: count for name, count in counts.items() if name != label}
    if not others or isinstance(source.images, list):  # a directory's name is deliberate
        return
    is_numeric = all(map(_INTEGER.fullmatch, others))
    if label == "-1":  # signs, ratings and offsets, but not scikit-learn's unlabelled samples
        if not is_numeric or set(others) in ({"1"}, {"0", "1"}) or "-2" in others:
            return
    elif label == "NA" and all(re.fullmatch("[A-Z]{2,5}", name) for name in others):
        return  # among other codes, such as EU and APAC
    smallest, largest = min(others.values()), max(others.values())
    is_typical = smallest / MAX_CLASS_SIZE_RATIO <= counts[label] <= largest * MAX_CLASS_SIZE_RATIO
    subject = f"{source.locate_sample(source.labels.index(label))} has the label {label!r}"
    if not is_typical or (is_numeric and label != "-1"):
        raise UserError(
            f"{subject}, which marks a missing label. Label or remove the {counts[label]} samples "
            "that have it, or rename it if it is a class."
        )
    log.warning("%s. It is as frequent as the other classes, so it is read as one.", subject)
