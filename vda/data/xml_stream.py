"""Reading an XML file of any size, one child of its root element at a time."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement
from xml.parsers import expat

from vda.errors import convert_to_user_error

LINE_ATTRIBUTE = "#line"  # not a valid XML name, so no file can set it
CHUNK_BYTES = 65_536
MAX_DEPTH = 32  # CVAT's deepest element is at 9
# Bounds the memory. One CVAT track of this size has about 700,000 frames.
MAX_CHILD_BYTES = 100_000_000


def stream_children(path: Path) -> Iterator[Element]:
    """Yield each child of the root element of `path`, with its subtree.

    Every element has its line number in the attribute LINE_ATTRIBUTE.

    Raises:
        UserError: if the file is malformed, has a DOCTYPE or exceeds this module's limits.
    """
    parser = expat.ParserCreate()
    parser.buffer_text = True
    stack: list[Element] = []
    completed: list[Element] = []

    def start_element(tag: str, attributes: dict[str, str]) -> None:
        if len(stack) > MAX_DEPTH:
            raise ValueError(f"its elements are nested deeper than the limit of {MAX_DEPTH}")
        attributes[LINE_ATTRIBUTE] = str(parser.CurrentLineNumber)
        is_nested = len(stack) > 1
        stack.append(
            SubElement(stack[-1], tag, attributes) if is_nested else Element(tag, attributes)
        )

    def end_element(_: str) -> None:
        element = stack.pop()
        if len(stack) == 1:
            completed.append(element)

    def add_text(text: str) -> None:
        if len(stack) > 1 and not text.isspace():
            stack[-1].text = (stack[-1].text or "") + text

    def refuse_doctype(*_: object) -> None:
        raise ValueError("it has a DOCTYPE, whose entities could expand without limit")

    parser.StartElementHandler, parser.EndElementHandler = start_element, end_element
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = add_text, refuse_doctype
    errors = expat.ExpatError, ValueError, LookupError
    with convert_to_user_error(path, "cannot read as XML", *errors), path.open("rb") as file:
        pending_bytes, chunk = 0, b"start"
        while chunk:
            chunk = file.read(CHUNK_BYTES)
            parser.Parse(chunk, not chunk)
            pending_bytes = 0 if completed else pending_bytes + len(chunk)
            if pending_bytes > MAX_CHILD_BYTES:
                raise ValueError(f"an element is over the limit of {MAX_CHILD_BYTES:,} bytes")
            yield from completed
            completed.clear()
