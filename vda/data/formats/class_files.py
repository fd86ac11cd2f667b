"""Files that name a dataset's classes by number: classes.txt, obj.names and similar."""

import re
from itertools import pairwise
from pathlib import Path

from msgspec import Struct

from vda.data.documents import read_json, read_nonblank_lines, read_text_prefix
from vda.data.images import IMAGE_SUFFIXES, find_files
from vda.errors import UserError

# Of labelImg and Label Studio, Roboflow (with an underscore), makesense.ai and TensorFlow Lite.
CLASS_FILE_STEMS = "classes", "_classes", "labels", "labelmap", "label_map"
_NUMBERED_LINE = re.compile(r"(\d+)[\s:,;]+(\S.*)")
_DATUMARO_LINE = re.compile(r"(.+):(\d+,\d+,\d+)?:[^:]*:[^:]*")  # name:colour:parts:actions


class _Category(Struct):
    id: int
    name: str


class _Notes(Struct):
    categories: list[_Category]


def find_class_files(directory: Path) -> list[Path]:
    """Return the class files in `directory` itself. Label Studio's notes.json comes first."""
    names = {f"{stem}.txt" for stem in CLASS_FILE_STEMS} | {"notes.json"}
    files = [
        Path(file)
        for file in find_files(directory, {".txt", ".json", ".names", ".labels"}, deep=False)
        if file.lower().endswith((".names", ".labels")) or file.rpartition("/")[2].lower() in names
    ]
    return sorted(filter(_has_class_names, files), key=lambda file: file.suffix != ".json")


def _has_class_names(file: Path) -> bool:
    """Return whether `file` is neither other JSON, an image list nor one image's boxes."""
    text = read_text_prefix(file)
    if file.suffix.lower() == ".json":
        return '"categories"' in text
    first_line = text.partition("\n")[0].lower()
    has_image = not IMAGE_SUFFIXES.isdisjoint(re.findall(r"\.\w+", first_line))
    return not has_image and not re.match(r"(\d[\d.e-]*\s+){4}\d", first_line)


def read_class_file(file: Path) -> dict[int, str]:
    """Return the names in `file` by class number: the stated one, or else the position from 0."""
    if file.suffix.lower() == ".json":
        categories = read_json(file, _Notes, "Label Studio's notes.json").categories
        return {category.id: category.name for category in categories}
    lines_by_number = read_nonblank_lines(file)
    lines = [line for line in lines_by_number.values() if not re.match(r"#(\s|$)", line)]
    numbered = [match for match in map(_NUMBERED_LINE.fullmatch, lines) if match]
    if len(numbered) == len(lines) and {int(match[1]) for match in numbered} == {
        *range(len(lines))
    }:
        return {int(match[1]): match[2].strip('"') for match in numbered}
    # A doubled line ending leaves an empty line after every name, which is not ambiguous.
    steps = {first + 1: second - first for first, second in pairwise(lines_by_number)}
    if len(set(steps.values())) > 1:
        number = next(number for number, step in steps.items() if step > min(steps.values()))
        raise UserError(
            f"{file}:{number}: this empty line may or may not count as a class. Remove it, or "
            "write a name on it."
        )
    names = (match[1] if (match := _DATUMARO_LINE.fullmatch(line)) else line for line in lines)
    return dict(enumerate(name.strip('"') for name in names))


def read_class_files(directory: Path) -> dict[int, str]:
    """Return the names by number from the class files in `directory`, which must agree."""
    files = find_class_files(directory)
    tables = [read_class_file(file) for file in files]
    sequences = [[table[number] for number in sorted(table)] for table in tables]
    for file, sequence in zip(files, sequences, strict=True):
        if sequence != sequences[0]:
            raise UserError(f"{files[0]} and {file} name different classes. Remove the wrong one.")
    return tables[0] if tables else {}
