"""The result of `vda data inspect`, and its text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

THUMBNAIL_COUNT = 12  # on the contact sheet
MAX_LISTED_SIZES = 3
MAX_LISTED_VALUES = 25
# The width and the number format of each column of the class table.
COLUMN_FORMATS = {
    "boxes": (9, ".0f"),
    "ignored": (9, ".0f"),
    "median_height": (15, ".0f"),
    "images": (9, ".0f"),
    "pixel_percent": (15, ".2f"),
    "samples": (9, ".0f"),
    **dict.fromkeys(("min", "mean", "max"), (12, ".4g")),
}
# For each format without objects: what it counts, what a sample may lack, and what its table lists.
SAMPLE_TERMS = {
    "images by class": ("images", "a label", "class"),
    "clips by class": ("clips", "a label", "class"),
    "feature table": ("rows", "a label", "class"),
    "images with poses": ("images", "a pose", "value"),
}
OBJECT_TERMS = "images", "objects", "class"


@dataclass(frozen=True)
class Inspection:
    """The result of `inspect`. The field names are the keys of `vda data inspect --json`.

    Attributes:
        source: The dataset's path.
        format: The name of the detected format.
        images: The count of images, or of other samples.
        empty_images: The count of those without objects, a label or a pose.
        sizes: The image counts of the most frequent sizes, keyed by WIDTHxHEIGHT.
        classes: For each class name, its `boxes`, `ignored` and `median_height`; for masks, its
            `images` and `pixel_percent`; and for a classifier's dataset, its `samples`. For each
            value of a pose, its `min`, `mean` and `max`.
        choices: For each selection key, such as `split`, whether each value was selected.
        problems: One message per problem.
        sheet: The path of the contact sheet, or None if no image could be drawn.
    """

    source: str
    format: str
    images: int
    empty_images: int
    sizes: dict[str, int]
    classes: dict[str, dict[str, float | None]]
    choices: dict[str, dict[str, bool]]
    problems: list[str]
    sheet: str | None

    def summary(self) -> str:
        """Return the text that `vda data inspect` prints."""
        unit, label_term, heading = SAMPLE_TERMS.get(self.format, OBJECT_TERMS)
        sizes = ", ".join(f"{count} of {size}" for size, count in self.sizes.items())
        image_line = f"{self.images} {unit}" + (f" ({sizes})" if sizes else "")
        if self.classes:
            image_line += f", {self.empty_images} without {label_term}"
        lines = [f"{self.source}: {self.format}", image_line]
        for key, values in self.choices.items():
            selected = [value for value, is_selected in values.items() if is_selected]
            excluded = [value for value, is_selected in values.items() if not is_selected]
            suffix = f" (not {_format_values(excluded)})" if excluded else ""
            lines.append(f"{key}: {_format_values(selected)}{suffix}")
        if self.classes:
            lines += ["", *_format_class_table(heading, self.classes)]
        lines += ["", "Problems:" if self.problems else "No problems."]
        lines += [f"  {problem}" for problem in self.problems]
        lines.append(f"Wrote {self.sheet}" if self.sheet else "No image to draw.")
        return "\n".join(lines)


def count_frequent_sizes(sizes: Iterable[Sequence[int]]) -> dict[str, int]:
    """Return `Inspection.sizes` for the (width, height) `sizes`, in which 1x1 means unknown."""
    size_counts = Counter(
        f"{width}x{height}" if width * height > 1 else "unknown size" for width, height in sizes
    )
    return dict(size_counts.most_common(MAX_LISTED_SIZES))


def _format_class_table(heading: str, classes: dict[str, dict[str, float | None]]) -> list[str]:
    name_width = max(map(len, [heading, *classes]))
    lines = [name.ljust(name_width) for name in (heading, *classes)]
    for key in next(iter(classes.values())):
        width, number_format = COLUMN_FORMATS[key]
        cells = [
            "-" if row[key] is None else format(row[key], number_format) for row in classes.values()
        ]
        cells.insert(0, key.replace("_", " "))
        lines = [line + cell.rjust(width) for line, cell in zip(lines, cells, strict=True)]
    return lines


def _format_values(values: list[str]) -> str:
    omitted_count = len(values) - MAX_LISTED_VALUES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(values[:MAX_LISTED_VALUES]) + suffix
