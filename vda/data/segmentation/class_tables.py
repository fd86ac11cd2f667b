"""Class files, which name the values or colours of masks."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from vda.data.documents import read_nonblank_lines
from vda.data.formats.class_files import read_class_file
from vda.data.images import find_files
from vda.data.segmentation.encoding import MaskEncoding
from vda.data.segmentation.label_sets import CAMVID_GROUPS, CAMVID_IDS, Colour
from vda.errors import UserError
from vda.files import write_text

# In order of preference. The others are CVAT's, CamVid's, Kaggle's, Roboflow's and labelme's.
CLASS_FILE_NAMES = (
    *("classes.txt", "labelmap.txt", "label_colors.txt", "class_dict.csv", "_classes.csv"),
    *("class_names.txt", "classes.csv", "labels.txt", "colors.txt"),
)
MAX_VALUE = 2**16 - 1

_SEPARATOR = r"[\s,;:]+"
_COLOUR = rf'"?(?P<r>\d+)"?{_SEPARATOR}"?(?P<g>\d+)"?{_SEPARATOR}"?(?P<b>\d+)"?'
_COLOUR_FIRST = re.compile(rf"{_COLOUR}{_SEPARATOR}(?P<name>.*[^\s,;])[\s,;]*")
_COLOUR_LAST = re.compile(rf"(?P<name>.*?[^\s,;:]){_SEPARATOR}{_COLOUR}(:.*|[\s,;]*)")
_VALUE_FIRST = re.compile(rf'"?(?P<value>\d+)"?{_SEPARATOR}(?P<name>.*[^\s,;])[\s,;]*')
MAX_LINE_LENGTH = 1000  # bounds the backtracking of those patterns


def find_class_file(directories: Iterable[Path]) -> Path | None:
    """Return the class file of the first of `directories` that has one."""
    for directory in directories:
        files = map(Path, find_files(directory, {".txt", ".csv"}, deep=False))
        files_by_name = {file.name.lower(): file for file in files}
        for name in CLASS_FILE_NAMES:
            if name in files_by_name:
                return files_by_name[name]
    return None


def read_class_table(file: Path) -> MaskEncoding:
    """Return the encoding in `file`, whose lines are NAME, VALUE NAME, R G B NAME or NAME R G B.

    Without a VALUE, a class's value is its position, from 0. A table may have a header.
    """
    lines = {
        number: line
        for number, line in read_nonblank_lines(file).items()
        if not re.fullmatch(r"#(\s.*)?|[,;\s]+", line)
    }
    if not lines or max(map(len, lines.values())) > MAX_LINE_LENGTH:
        raise UserError(
            f"{file}: expected lines of up to {MAX_LINE_LENGTH} characters with a class"
        )
    for pattern in _COLOUR_FIRST, _COLOUR_LAST, _VALUE_FIRST:
        if rows := _match_table(file, lines, pattern):
            return _build_encoding(file, rows)
    if file.suffix.lower() == ".csv":
        raise UserError(f"{file}: expected the columns VALUE,NAME or NAME,R,G,B")
    return MaskEncoding(str(file), read_class_file(file))


def write_class_file(path: Path, classes: Sequence[str]) -> None:
    """Write one of `classes` on each line of `path`."""
    write_text(path, "".join(" ".join(name.splitlines()) + "\n" for name in classes))


def _match_table(
    file: Path, lines: dict[int, str], pattern: re.Pattern[str]
) -> list[re.Match[str]]:
    """Return the match of each line after any header, or [] if most lines do not match."""
    matches = {number: pattern.fullmatch(line) for number, line in lines.items()}
    rows = [match for match in matches.values() if match]
    if 2 * len(rows) < len(lines):
        return []
    for index, (number, match) in enumerate(matches.items()):
        is_header = index == 0 and not re.search(r"\d", lines[number])
        channels = re.findall(r"\b(?:red|green|blue|[rgb])\b", lines[number].lower())
        if is_header and "".join(channel[0] for channel in channels) not in ("", "rgb"):
            raise UserError(f"{file}:{number}: expected the colour columns R, G, B in this order")
        if not match and not is_header:
            raise UserError(f"{file}:{number}: expected the columns of {rows[0].string!r}")
    return rows


def _build_encoding(file: Path, rows: Sequence[re.Match[str]]) -> MaskEncoding:
    names_by_value: dict[int, str] = {}
    names_by_colour: dict[Colour, str] = {}
    is_camvid = {"Column_Pole", "LaneMkgsDriv"} <= {row["name"].strip('"') for row in rows}
    # A colour table may also have a column of values, as in 3,road,128,64,128.
    has_values = all(_VALUE_FIRST.fullmatch(row["name"]) for row in rows)
    for position, row in enumerate(rows):
        numbered_row = _VALUE_FIRST.fullmatch(row["name"]) if has_values else None
        numbered_row = row if "value" in row.groupdict() else numbered_row
        if re.fullmatch(r"\d+([,;]\s*\d+)+", row["name"]):
            raise UserError(f"{file}: {row.string!r} has no class name")
        value = int(numbered_row["value"]) if numbered_row else position
        name = (numbered_row or row)["name"].strip('"')
        name = CAMVID_GROUPS.get(name, "void") if is_camvid else name
        if value > MAX_VALUE or names_by_value.setdefault(value, name) != name:
            raise UserError(f"{file}: {row.string!r} repeats a value, or exceeds {MAX_VALUE}")
        if "r" in row.groupdict():
            colour = int(row["r"]), int(row["g"]), int(row["b"])
            if max(colour) > 255 or names_by_colour.setdefault(colour, name) != name:
                raise UserError(f"{file}: {row.string!r} repeats a colour, or exceeds 255")
    default_classes = CAMVID_IDS[:-1] if is_camvid else ()
    return MaskEncoding(str(file), names_by_value, names_by_colour, False, default_classes)
