"""Loading YAML configs, with `_BASE_` files and KEY VALUE overrides, into typed `Options`.

A config is a stack of layers: the `_BASE_` files, the file itself, and one layer per override.
Later layers take precedence.
"""

import ast
import difflib
import io
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor

from vda.data.documents import read_yaml
from vda.errors import UserError, convert_to_user_error, refuse_url
from vda.options import Options
from vda.redaction import redact_values, register_urls

Schema = TypeVar("Schema", bound=Options)

DISABLED_VALUES = False, "false", "False"  # each turns an optional section off
COMMAND_LINE = "command line"  # the origin of overrides

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The wheel has the configs inside the package, and a checkout has them beside it.
SHIPPED_CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)


class ConfigLayer(NamedTuple):
    """The nested `settings` of one file or override, and their `origin` for error messages."""

    origin: str
    settings: dict[str, Any]


def build_config(
    schema: type[Schema], file_layers: Sequence[ConfigLayer], overrides: Sequence[str] = ()
) -> Schema:
    """Merge and validate a config.

    Args:
        schema: The `Options` class to return.
        file_layers: The layers of its files.
        overrides: `[KEY, VALUE, ...]`, with dotted keys.

    Raises:
        UserError: For an unknown key or an invalid value. The message names the layer that set it.
    """
    layers = [*file_layers, *_parse_overrides(overrides)]
    settings: dict[str, Any] = {}
    for layer in layers:
        register_urls(layer.settings)
        _LayerNormalizer(schema, layer.origin).normalize(layer.settings)
        settings = merge_settings(settings, layer.settings)
    refuse_url(str(settings.get("OUTPUT_DIR")), "a local directory as OUTPUT_DIR")
    try:
        return schema.model_validate(settings)
    except ValidationError as error:
        # pydantic's message quotes both ends of each value, which cannot be redacted.
        raise UserError(_describe_validation_error(error, layers, file_layers[-1].origin)) from None


def read_task(file: str | Path) -> object:
    """Return the TASK of the config `file`, which selects its schema. The default is detection."""
    layers = read_config_layers(find_config(file), find_config)
    tasks = [task for layer in layers if (task := layer.settings.get("TASK"))]
    return tasks[-1] if tasks else "detection"


def format_config(config: Options) -> str:
    """Return `config` as YAML, with its URLs redacted."""
    text = io.StringIO()
    YAML().dump(redact_values(config.model_dump(mode="json")), text)
    return text.getvalue()


def flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested `settings` by dotted key, after `prefix`, redacted as in `format_config`."""
    flat_settings: dict[str, Any] = {}
    for key, value in redact_values(settings).items():
        if isinstance(value, Mapping):
            flat_settings |= flatten_settings(value, f"{prefix}{key}.")
        else:
            flat_settings[f"{prefix}{key}"] = value
    return flat_settings


def merge_settings(base: Mapping[str, Any], updates: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `updates` applied recursively. Neither argument is modified."""
    merged = dict(base)
    for key, value in updates.items():
        are_both_sections = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge_settings(merged[key], value) if are_both_sections else value
    return merged


def find_config(name: str | Path, directory: Path = Path()) -> Path:
    """Return the path of the config file `name`: in `directory`, or else among the shipped ones."""
    refuse_url(name, "a local config file")
    path = Path(name).expanduser()
    for search_directory in directory, SHIPPED_CONFIG_DIRECTORY, SHIPPED_CONFIG_DIRECTORY.parent:
        if (search_directory / path).is_file():
            return search_directory / path
    shipped_names = [
        file.relative_to(SHIPPED_CONFIG_DIRECTORY.parent).as_posix()
        for file in SHIPPED_CONFIG_DIRECTORY.rglob("*.yaml")
    ]
    suggestions = difflib.get_close_matches(str(name), shipped_names, n=1)
    hint = f" Did you mean {suggestions[0]}?" if suggestions else ""
    raise UserError(f"{directory / path}: no such config file.{hint}")


def read_config_layers(
    path: Path,
    find_base: Callable[[str, Path], Path],
    constructor: type[SafeConstructor] = SafeConstructor,
    include_stack: tuple[Path, ...] = (),
) -> Iterator[ConfigLayer]:
    """Yield the layers of a file's `_BASE_` files, recursively, and then that of the file.

    Args:
        path: The YAML file.
        find_base: Maps a `_BASE_` entry and the directory of the including file to a path.
        constructor: The YAML constructor, which decides what tags are allowed.
        include_stack: The resolved paths of the files that include `path`, to detect cycles.
    """
    if path.resolve() in include_stack:
        raise UserError(f"{path}: its _BASE_ files lead back to it")
    settings = read_yaml(path, constructor) or {}
    if not isinstance(settings, dict):
        raise UserError(f"{path}: expected KEY: value lines")
    base_names = settings.pop("_BASE_", None) or []
    include_stack = (*include_stack, path.resolve())
    for base_name in base_names if isinstance(base_names, list) else [base_names]:
        base_path = find_base(str(base_name), path.parent)
        yield from read_config_layers(base_path, find_base, constructor, include_stack)
    yield ConfigLayer(str(path), settings)


def list_config_keys(schema: type[Options], prefix: str = "") -> Iterator[str]:
    """Yield the dotted key of every setting in `schema`, after `prefix`."""
    for name, field in schema.model_fields.items():
        key = prefix + name.upper()
        section_schema = _get_section_schema(field)
        if section_schema and not _has_named_sections(field):
            yield from list_config_keys(section_schema, f"{key}.")
        else:
            yield key


def _parse_overrides(overrides: Sequence[str]) -> Iterator[ConfigLayer]:
    register_urls(list(overrides))
    if len(overrides) % 2:
        raise UserError(f"{COMMAND_LINE}: expected KEY VALUE pairs, not: {' '.join(overrides)}")
    for key, text in zip(overrides[::2], overrides[1::2], strict=True):
        refuse_url(key, "a config key")
        # Scalars stay strings until their type is known, so that a directory can be named 007.
        value: Any = text
        with convert_to_user_error(COMMAND_LINE, f"cannot read the value of {key}", YAMLError):
            if text.startswith(("[", "{")) or text == "null":
                value = YAML(typ="safe", pure=True).load(text)
        for component in reversed(key.split(".")):
            value = {component: value}
        yield ConfigLayer(COMMAND_LINE, value)


def _describe_validation_error(
    error: ValidationError, layers: Sequence[ConfigLayer], file: str | Path
) -> str:
    """Describe the first failure in `error`, and name the last layer that set its key."""
    details = error.errors()[0]
    key = ".".join(component for component in details["loc"] if isinstance(component, str))
    origins = [layer.origin for layer in layers if key in flatten_settings(layer.settings)]
    message = details["msg"].removeprefix("Value error, ")
    if key:
        message = f"{key}: {message}, not {reprlib.repr(redact_values(details['input']))}"
    return f"{origins[-1] if origins else file}: {message}"


def _get_section_schema(field: FieldInfo) -> type[Options] | None:
    """Return the `Options` class in the type of `field`, or None if `field` is not a section."""
    for annotation in field.annotation, *get_args(field.annotation):
        if isinstance(annotation, type) and issubclass(annotation, Options):
            return annotation
    return None


def _has_named_sections(field: FieldInfo) -> bool:
    """Return whether `field` maps user-defined names to sections, as STUDY.METHODS does."""
    return get_origin(field.annotation) is dict


class _LayerNormalizer:
    """Rejects a layer's unknown keys, and converts values whose meaning depends on their type.

    Args:
        schema: The schema of the settings. Suggestions for an unknown key come from its keys.
        origin: The layer's origin.
        prefix: The dotted position of `schema` in the config.
    """

    def __init__(self, schema: type[Options], origin: str, prefix: str = "") -> None:
        self.schema = schema
        self.origin = origin
        self.prefix = prefix

    def normalize(self, settings: dict[str, Any]) -> None:
        """Check and convert `settings` in place."""
        self._normalize_section(self.schema, settings, self.prefix)

    def _normalize_section(
        self, schema: type[Options], settings: dict[str, Any], prefix: str
    ) -> None:
        fields = {name.upper(): field for name, field in schema.model_fields.items()}
        for key, value in settings.items():
            dotted_key = f"{prefix}{key}"
            if key not in fields:
                raise UserError(self._describe_unknown_key(dotted_key, value))
            field = fields[key]
            section_schema = _get_section_schema(field)
            if section_schema is None:
                settings[key] = self._parse_tuple(value, dotted_key)
            elif _has_named_sections(field):
                if isinstance(value, dict):
                    self._normalize_named_sections(section_schema, value, dotted_key)
            elif isinstance(value, dict):
                self._normalize_section(section_schema, value, f"{dotted_key}.")
            elif value in DISABLED_VALUES and field.default is None:
                settings[key] = None
            elif value is None:
                if field.default is None:
                    raise UserError(
                        f"{self.origin}: {dotted_key} has no value. Write {{}} to turn it on with "
                        "its defaults, or false to turn it off."
                    )
                settings[key] = {}

    def _normalize_named_sections(
        self, schema: type[Options], sections: dict[str, Any], dotted_key: str
    ) -> None:
        for name, section in sections.items():
            if isinstance(section, dict):
                _LayerNormalizer(schema, self.origin, f"{dotted_key}.{name}.").normalize(section)
            elif section in DISABLED_VALUES:
                sections[name] = False

    def _parse_tuple(self, value: Any, dotted_key: str) -> Any:
        """Parse a string such as `("a", "b")`, as detectron2 writes lists. Return others as is."""
        if not (isinstance(value, str) and value.startswith("(") and value.endswith(")")):
            return value
        problem = f"cannot read {dotted_key}"
        with convert_to_user_error(self.origin, problem, ValueError, SyntaxError):
            return ast.literal_eval(value)

    def _describe_unknown_key(self, dotted_key: str, value: Any) -> str:
        if dotted_key == "STUDY":
            return f"{self.origin}: has a STUDY section, so run it with vda transfer"
        if isinstance(value, dict) and value:
            dotted_key += f".{next(iter(value))}"
        known_keys = list(list_config_keys(self.schema, self.prefix))
        [suggestion] = difflib.get_close_matches(dotted_key.upper(), known_keys, n=1, cutoff=0)
        return f"{self.origin}: unknown key {dotted_key}. Did you mean {suggestion}?"
