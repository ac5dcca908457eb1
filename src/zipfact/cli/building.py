"""From a command's options to the model, the counts and the methods that they stand for."""

from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zipfact as zf
from zipfact.cli.inputs import opened_data, read_counts
from zipfact.cli.options import MODEL_NAMES, MethodOptions, ModelChoice, Reading, Settings, given
from zipfact.errors import InputError, listing

if TYPE_CHECKING:
    from zipfact.inference.methods import Method

_COLUMN_LISTS = ("rate_on", "zero_on", "categorical")


def model_and_counts(
    data: Path, choice: ModelChoice, reading: Reading, methods: list[str], client: Any = None
) -> tuple["zf.Model", "zf.Counts"]:
    from zipfact.inference.registry import model_named
    from zipfact.models.core.base import RegressionModel
    from zipfact.models.regional.places import has_place

    settings = settings_of(choice)
    source: Any = data
    if choice.formula is not None:
        if (choice.model or "zip").lower() not in ("zip", "zip-regression"):
            raise InputError(f"--formula is for a regression, not {choice.model}. Leave out --model.")
        regression = build_model(model_named("zip-regression"), settings)
        assert isinstance(regression, RegressionModel)
        return regression, regression.read(opened_data(data, reading, *regression.columns), reading.value)
    if choice.model is None:
        counts = read_counts(data, reading, client=client)
        if not has_place(counts):
            raise InputError(f"Choose a model with --model ({MODEL_NAMES}), or give the items' places with --items.")
        return build_model(model_named("regional"), settings), counts
    if choice.model.lower() in ("zip", "zip-regression"):
        options = (*_COLUMN_LISTS, "offset", "weights")
        covariates = [name for option in options for name in names_in(getattr(choice, option))]
        source = opened_data(data, reading, *covariates)
        has_pairs = reading.user_column or reading.item_column or reading.items or source.layout
        is_plain = reading.value not in (None, "none") and not (
            has_pairs or (source.named("user") and source.named("item"))
        )
        if covariates or is_plain:  # each row is one observation, and not a user and item pair
            if reading.value is None:
                raise InputError("Name the column of counts with --value.")
            # With no covariates this is the plain ZIP, which has more closed-form methods.
            is_zip = not (covariates or choice.family or choice.zeros) and {"cavi", "gibbs"} & set(methods)
            model = build_model(model_named("zip" if is_zip else "zip-regression"), settings)
            return model, zf.Counts.from_rows(source, value=reading.value, covariates=getattr(model, "columns", ()))
    model = build_model(model_named(choice.model.lower()), settings)
    return model, read_counts(source, reading, client=client, kind=model.reads_as)


def names_in(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def settings_of(options: Settings) -> dict[str, Any]:
    """The arguments for a model: those with a flag of their own, and those of --set."""
    settings = {name: names_in(value) if name in _COLUMN_LISTS else value for name, value in given(options).items()}
    settings.pop("model", None)
    for setting in settings.pop("others", ()):
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as user_shape=0.1, not {setting!r}.")
        settings[name.strip().replace("-", "_")] = _parsed(text.strip())
    return settings


def settings_known_to(model: type["zf.Model"]) -> list[str]:
    return [field.name for field in fields(model) if field.repr]


def build_model(model: type["zf.Model"], settings: dict[str, Any]) -> "zf.Model":
    known = settings_known_to(model)
    if unknown := [name for name in settings if name not in known]:
        raise InputError(f"{model.name} has no setting {listing(unknown)}. Its settings are {listing(known, most=30)}.")
    return model(**settings)


def build_methods(names: list[str], flags: MethodOptions) -> list["Method"]:
    """Each method takes those of the flags that apply to it, and every flag must apply to one."""
    from zipfact.inference.registry import as_method

    options = {name: _parsed(str(value)) for name, value in given(flags).items()}
    defaults = [as_method(name) for name in names]
    if unused := [f"--{name}" for name in options if not any(hasattr(method, name) for method in defaults)]:
        raise InputError(f"{' and '.join(unused)} cannot be used with {listing(names)}. Choose another method.")
    return [
        type(method)(**{name: value for name, value in options.items() if hasattr(method, name)}) for method in defaults
    ]


def _parsed(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text
