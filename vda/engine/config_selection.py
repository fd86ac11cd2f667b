"""A config that is selected by the names of a benchmark, a model and methods."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from vda.engine.config import (
    SHIPPED_CONFIG_DIRECTORY,
    ConfigLayer,
    find_config,
    merge_settings,
    read_config_layers,
    read_task,
)
from vda.errors import UserError, refuse_url

BENCHMARK_FILE_NAME = "study.yaml"  # it has the target's images, and the methods to compare


class ConfigSelection(NamedTuple):
    """The arguments of `vda train` and `vda transfer` that select config files.

    Attributes:
        file: A config file, unless `benchmark` is set.
        benchmark: A directory of the shipped configs that has a study.yaml.
        model: It replaces the MODEL section: a name in `configs/models/`, a config file, or else
            a value of MODEL.WEIGHTS.
        methods: They replace the ADAPT section or, in a study, the rows. Each is a name in the
            task's `methods/`, a config file, or else a key of ADAPT.
    """

    file: str | Path = ""
    benchmark: str = ""
    model: str = ""
    methods: Sequence[str] = ()

    @classmethod
    def create(cls, value: "str | Path | ConfigSelection") -> "ConfigSelection":
        """Return `value`, or the selection of that file."""
        return value if isinstance(value, ConfigSelection) else cls(value)

    def find_base_file(self) -> Path:
        """Return the path of `file`, or of the config of `benchmark`."""
        if bool(self.file) == bool(self.benchmark):
            raise UserError("Give either --config-file or --benchmark.")
        if self.file:
            return find_config(self.file)
        files = {
            path.parent.relative_to(SHIPPED_CONFIG_DIRECTORY).as_posix(): path
            for pattern in ("*", "segmentation/*")
            for path in SHIPPED_CONFIG_DIRECTORY.glob(f"{pattern}/{BENCHMARK_FILE_NAME}")
        }
        if self.benchmark not in files:
            names = ", ".join(sorted(files))
            raise UserError(f"--benchmark {self.benchmark}: expected one of {names}")
        return files[self.benchmark]

    def read_layers(self, is_study: bool) -> list[ConfigLayer]:
        """Return the layers of a study's config, or else of one run's."""
        base_file = self.find_base_file()
        layers = [*read_config_layers(base_file, find_config)]
        task_directory = SHIPPED_CONFIG_DIRECTORY
        if (task := read_task(base_file)) != "detection":
            task_directory /= str(task)
        if self.benchmark:
            layers.append(self._get_output_layer(layers, is_study))
            if not is_study:
                _remove_section(layers, "STUDY")
        if self.model:
            _remove_section(layers, "MODEL")
            weights = {"MODEL": {"WEIGHTS": self.model}}
            layers += _read_choice("--model", self.model, task_directory / "models", weights)
        if self.methods:
            _remove_section(layers, "ADAPT")
            for layer in layers:
                if isinstance(study := layer.settings.get("STUDY"), dict):
                    study.pop("METHODS", None)
        for method in self.methods:
            section: dict[str, Any] = {"ADAPT": {method.upper(): {}}}
            method_layers = _read_choice("--method", method, task_directory / "methods", section)
            adapt = _merge_section(method_layers, "ADAPT")
            row = {"STUDY": {"METHODS": {Path(method).stem.replace("_", " "): {"ADAPT": adapt}}}}
            layers.append(ConfigLayer(f"--method {method}", row if is_study else {"ADAPT": adapt}))
        return layers

    def _get_output_layer(self, layers: Sequence[ConfigLayer], is_study: bool) -> ConfigLayer:
        """Return an OUTPUT_DIR beside the benchmark's own, which is named after the selection."""
        names = [self.model, *(["study"] if is_study else self.methods or ["source_only"])]
        name = "+".join(re.sub(r"[^\w-]", "_", Path(name).stem) for name in names if name)
        *_, directory = (
            row.settings["OUTPUT_DIR"] for row in layers if "OUTPUT_DIR" in row.settings
        )
        parent = PurePosixPath(directory).parent
        return ConfigLayer("--benchmark", {"OUTPUT_DIR": str(parent / name)})


def _read_choice(
    flag: str, name: str, directory: Path, fallback: dict[str, Any]
) -> list[ConfigLayer]:
    """Return the layers of the file `name`, or of `directory`/`name`.yaml, or else `fallback`."""
    refuse_url(name, f"a name or a local file as {flag}")
    shipped_files = {path.stem: path for path in directory.glob("*.yaml")}
    if name in shipped_files:
        return [*read_config_layers(shipped_files[name], find_config)]
    if name.lower().endswith((".yaml", ".yml")):
        return [*read_config_layers(find_config(name), find_config)]
    return [ConfigLayer(f"{flag} {name}", fallback)]


def _merge_section(layers: Iterable[ConfigLayer], key: str) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for layer in layers:
        merged = merge_settings(merged, layer.settings)
    if not isinstance(merged.get(key), dict):
        raise UserError(f"{layer.origin}: has no {key} section")
    return merged[key]


def _remove_section(layers: Iterable[ConfigLayer], key: str) -> None:
    for layer in layers:
        layer.settings.pop(key, None)
