"""The base class of config sections, and the field types that they have in common."""

from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# The validation context of a run's saved settings. These list every key of the version that wrote
# them, so a missing key means that version's behaviour, which may differ from the default.
SAVED_RUN_CONTEXT = "saved run"


class Options(BaseModel):
    """An immutable, validated config section. A field's YAML key is its name in upper case."""

    model_config = ConfigDict(
        alias_generator=str.upper,
        validate_by_name=True,
        serialize_by_alias=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        extra="forbid",
        frozen=True,
    )


Fraction01 = Annotated[float, Field(ge=0, le=1)]

# A tuple of strings. A config may give one value, a list, or null for none.
Names = Annotated[
    tuple[str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value or ()),
]
