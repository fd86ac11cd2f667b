"""The base classes of a study's config: a task's training config plus the rows to compare."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, ValidationError, model_validator

from vda.engine.config import find_config, merge_settings
from vda.engine.config_selection import ConfigSelection
from vda.engine.run_config import RunConfig, Seed
from vda.errors import UserError
from vda.options import Options

SOURCE_ONLY, ORACLE = "source only", "oracle"  # names of the rows that a study adds
# The fraction of labelled training samples drawn from a row's LABELLED_IMAGES (empirical).
LABELLED_TARGET_FRACTION = 0.25

RowKind = Literal["baseline", "method", "real labels", "oracle"]


class BaseRowOptions(Options):
    """One entry of STUDY.METHODS. A subclass gives `adapt` its task's type."""

    config: str = ""  # a config file, of which only the ADAPT section is used
    adapt: Any
    labelled_images: NonNegativeInt = 0


def _drop_disabled_rows(rows: object) -> object:
    if isinstance(rows, dict):
        return {name: row for name, row in rows.items() if row is not False}
    return rows


def _wrap_scalar(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Seeds = Annotated[tuple[Seed, ...], BeforeValidator(_wrap_scalar), Field(min_length=1)]
DROP_DISABLED_ROWS = BeforeValidator(_drop_disabled_rows)


class BaseStudyOptions(Options):
    """STUDY. docs/transfer.md describes the keys. A subclass gives `methods` its type."""

    seeds: Seeds = (0, 1, 2)
    oracle: str | None = None
    methods: dict[str, Any]

    @property
    def unique_seeds(self) -> list[int]:
        """`seeds` in order, without duplicates."""
        return list(dict.fromkeys(self.seeds))


class Row(NamedTuple):
    """One row of the results table. It is trained once per seed."""

    name: str
    kind: RowKind
    adapt: Any  # the task's ADAPT section
    labelled_images: int = 0


class BaseStudyConfig(RunConfig):
    """The first base class of a task's study config. The second is `run_schema`."""

    run_schema: ClassVar[Any]  # the task's training config

    if TYPE_CHECKING:  # the subclass has these fields
        study: Any
        adapt: Any
        datasets: Any

    @classmethod
    def load(cls, file: str | Path | ConfigSelection, overrides: Sequence[object] = ()) -> Self:
        """Read `file`, apply the KEY, VALUE `overrides`, and inline each row's CONFIG file."""
        config = super().load(file, overrides)
        config_directory = ConfigSelection.create(file).find_base_file().parent
        rows = {
            name: _inline_row_config(cls.run_schema, name, row, config_directory)
            if row.config
            else row
            for name, row in config.study.methods.items()
        }
        study = config.study.model_copy(update={"methods": rows})
        return config.model_copy(update={"study": study})

    def list_rows(self) -> list[Row]:
        """Return the baseline, unsupervised rows, rows with real labels and oracle, in order."""
        rows = [Row(SOURCE_ONLY, "baseline", type(self.adapt)())]
        for name, options in self._collect_row_options().items():
            if name in (SOURCE_ONLY, ORACLE):
                raise UserError(f"STUDY.METHODS: the row name {name!r} is reserved")
            if not (options.adapt.enabled_methods or options.labelled_images):
                raise UserError(f"STUDY.METHODS: {name!r} enables no method")
            if options.labelled_images and not self.study.oracle:
                raise UserError(f"STUDY.METHODS: LABELLED_IMAGES of {name!r} needs STUDY.ORACLE")
            uses_real_labels = options.labelled_images or options.adapt.uses_real_labels
            kind: RowKind = "real labels" if uses_real_labels else "method"
            rows.append(Row(name, kind, options.adapt, options.labelled_images))
        rows.sort(key=lambda row: row.kind == "real labels")
        if self.study.oracle:
            rows.append(Row(ORACLE, "oracle", type(self.adapt)()))
        return rows

    def derive_run_config(
        self, row: Row, seed: int, output_directory: Path, **sections: Options
    ) -> Any:
        """Return the config of the run of `row` with `seed`, in which `sections` replace ours."""
        common_fields = {name: getattr(self, name) for name in self.run_schema.model_fields}
        run_fields = {"adapt": row.adapt, "seed": seed, "output_dir": str(output_directory)}
        return self.run_schema.model_validate(common_fields | run_fields | sections)

    def get_row_datasets(self, row: Row) -> Any:
        """Return the DATASETS of `row`, without the target images unless it needs them."""
        updates: dict[str, Any] = {} if row.adapt.needs_target else {"unlabeled": ()}
        if row.kind == "oracle":
            updates |= {"train": (self.study.oracle,), "train_weights": ()}
        return self.datasets.model_copy(update=updates)

    def _collect_row_options(self) -> dict[str, BaseRowOptions]:
        """Return STUDY.METHODS, preceded by a row for the top-level ADAPT if it has a method."""
        rows = self.study.methods
        if not self.adapt.enabled_methods:
            if self.adapt.burn_in != type(self.adapt)().burn_in:
                raise UserError(
                    "ADAPT.BURN_IN applies to no row, since every row has a separate ADAPT. "
                    "Set STUDY.METHODS.NAME.ADAPT.BURN_IN."
                )
            return rows
        name = " + ".join(self.adapt.enabled_methods).replace("_", " ")
        if name in rows and rows[name].adapt != self.adapt:
            raise UserError(
                f"ADAPT adds a row {name!r}, which STUDY.METHODS has already. To change that "
                f"row, set 'STUDY.METHODS.{name}.ADAPT'."
            )
        return {name: BaseRowOptions(adapt=self.adapt)} | rows

    @model_validator(mode="after")
    def _require_target(self) -> Self:
        if not self.datasets.unlabeled:
            raise ValueError("a study needs target images in DATASETS.UNLABELED")
        return self


def _inline_row_config(
    run_schema: Any, name: str, row: BaseRowOptions, config_directory: Path
) -> BaseRowOptions:
    """Return `row` with its ADAPT merged over the ADAPT of its CONFIG file."""
    base_adapt = run_schema.load(find_config(row.config, config_directory)).adapt
    settings = merge_settings(_dump_explicit_fields(base_adapt), _dump_explicit_fields(row.adapt))
    try:
        adapt = type(base_adapt).model_validate(settings)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise UserError(f"STUDY.METHODS: {name!r}: {cause}") from error
    return row.model_copy(update={"config": "", "adapt": adapt})


def _dump_explicit_fields(options: Options) -> dict[str, Any]:
    """Return the keys that were set explicitly, with None for a method that was disabled."""
    explicit_keys = dict.fromkeys(name.upper() for name in options.model_fields_set)
    return explicit_keys | options.model_dump(exclude_unset=True)
