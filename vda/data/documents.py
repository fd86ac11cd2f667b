"""Reading text, JSON, XML and YAML files, with limits against memory exhaustion."""

import io
import json
from pathlib import Path
from typing import Any, TypeVar
from xml.etree import ElementTree

import msgspec
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import Node

from vda.errors import UserError, convert_to_user_error

Content = TypeVar("Content")

MAX_XML_BYTES = 20_000_000
MAX_YAML_BYTES = 250_000
MAX_YAML_VALUES = 100_000  # after aliases are expanded
TEXT_PREFIX_BYTES = 16_384


def read_bytes(path: Path | str, count: int = -1) -> bytes:
    """Return the first `count` bytes of the file at `path`, or all of them if `count` is -1."""
    with io.FileIO(path) as file:  # for a small file, a Path and a buffer would double the time
        return file.read(count)


def read_lines(path: Path | str) -> list[str]:
    """Return the lines of the UTF-8 file at `path`, without line endings or byte order mark."""
    with convert_to_user_error(path, "cannot read as UTF-8 text", UnicodeError):
        if "\0" in (text := read_bytes(path).decode()):
            raise UnicodeError("it has a zero byte")
    return text.removeprefix("\ufeff").splitlines()


def read_nonblank_lines(path: Path) -> dict[int, str]:
    """Return the stripped, non-blank lines of the file at `path`, keyed by line number from 1."""
    lines = enumerate(map(str.strip, read_lines(path)), 1)
    return {number: line for number, line in lines if line}


def read_text_prefix(path: Path | str) -> str:
    """Return the start of the file at `path` for format detection, ignoring undecodable bytes."""
    with convert_to_user_error(path, "cannot read"):
        prefix = read_bytes(path, TEXT_PREFIX_BYTES)
    return prefix.decode("utf-8-sig", "ignore").replace("\r", "\n").lstrip()


def read_json(path: Path | str, schema: type[Content], kind: str) -> Content:
    """Read and validate a JSON file.

    Args:
        path: The file.
        schema: The msgspec type to decode into. Other fields are skipped, so that masks and
            polygons take no memory.
        kind: What the file should be, for the message "cannot read as KIND".

    Returns:
        An instance of `schema`.
    """
    with convert_to_user_error(
        path, f"cannot read as {kind}", ValueError, RecursionError, msgspec.DecodeError
    ):
        content = read_bytes(path)
        try:
            return msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # Python's json writes NaN, which msgspec rejects
            return msgspec.convert(json.loads(content), schema, strict=False)


class _DoctypeRejectingBuilder(ElementTree.TreeBuilder):
    def doctype(self, *_: object) -> None:
        raise ValueError("it has a DOCTYPE, whose entities could expand without limit")


def read_xml(path: Path | str) -> ElementTree.Element:
    """Return the root element of the XML file at `path`, which must have no DOCTYPE."""
    with convert_to_user_error(
        path, "cannot read as XML", ElementTree.ParseError, ValueError, LookupError
    ):
        _check_file_size(path, MAX_XML_BYTES)
        parser = ElementTree.XMLParser(target=_DoctypeRejectingBuilder())
        return ElementTree.parse(path, parser).getroot()


def read_yaml(path: Path, constructor: type[SafeConstructor] = SafeConstructor) -> Any:
    """Return the content of the YAML file at `path`, with its values built by `constructor`."""
    with convert_to_user_error(
        path, "cannot read as YAML", YAMLError, ValueError, TypeError, RecursionError
    ):
        _check_file_size(path, MAX_YAML_BYTES)
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = constructor
        root = yaml.compose(path)
        _check_yaml_expansion(root)
        return root and yaml.constructor.construct_document(root)


def _check_yaml_expansion(root: Node | None) -> None:
    """Count the values in the node graph, once per use of an alias, before any is constructed."""
    stack, value_count = [root], 0
    while stack:
        node = stack.pop()
        children = node.value if isinstance(node, Node) else node
        if isinstance(children, list | tuple):
            stack += children
            value_count += len(children)
            if value_count > MAX_YAML_VALUES:
                raise ValueError(f"it expands past the limit of {MAX_YAML_VALUES:,} values")


def _check_file_size(path: Path | str, max_bytes: int) -> None:
    if Path(path).stat().st_size > max_bytes:
        raise UserError(f"{path}: is over the limit of {max_bytes:,} bytes")
