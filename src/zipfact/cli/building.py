"""From a command's flags to the model, the counts and the methods that they stand for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import zipfact as zf
from zipfact.cli.options import MODEL_NAMES
from zipfact.errors import InputError, listing

if TYPE_CHECKING:
    from zipfact.counts.columns import Table
    from zipfact.inference.methods import Method

# Commands declare their flags as parameters, and hand them on by these names.
Flags = Mapping[str, Any]
_READING = ("items", "users", "kind", "user_column", "item_column", "value", "repeats", "header", "wide")
_MODEL = ("factors", "communities", "link", "loss", "exposure", "offset")
_COLUMN_LISTS = ("rate_on", "zero_on", "categorical")
_METHOD = ("guide", "chains", "draws", "warmup", "batch", "zeros")


def read_counts(flags: Flags, like: "zf.Counts | None" = None) -> "zf.Counts":
    """With `like`, of the same kind as those counts, and from the same columns where the table has them."""
    from zipfact.counts.table import read_like

    if like is not None:
        return read_like(flags["data"], like, **_given(flags, _READING))
    if flags.get("client") is not None:
        from zipfact.counts.shards import read_for

        return read_for(flags["client"], flags["data"], **_given(flags, _READING))
    return zf.read(flags["data"], **_given(flags, _READING))


def model_and_counts(
    flags: Flags, methods: list[str], earlier: "zf.Fit | None" = None
) -> tuple["zf.Model", "zf.Counts"]:
    """With an `earlier` fit to continue, its model, and its counts merged with the file's."""
    from zipfact.inference.registry import model_named
    from zipfact.models.regional.places import has_place

    is_zip = earlier is None and (flags["model"] or "").lower() in ("zip", "zip-regression")
    if is_zip:
        flags = {**flags, "data": _opened(flags)}
    if earlier is not None:
        if flags["model"] not in (None, earlier.model.name) or _given(flags, (*_MODEL, *_COLUMN_LISTS, "settings")):
            raise InputError("--continue takes the model and its settings from the saved fit. Leave them out.")
        if "user" not in earlier.counts.columns and earlier.counts.shape[1] == 1:
            raise InputError("--continue is for users and items. Fit a plain table again with all of its rows.")
        model = earlier.model
        counts = earlier.counts.merge(read_counts({**flags, "kind": flags["kind"] or earlier.counts.kind}))
    elif flags["model"] is None:
        counts = read_counts(flags)
        if not has_place(counts):
            raise InputError(f"Choose a model with --model ({MODEL_NAMES}), or give the items' places with --items.")
        model = build_model(zf.models.Regional, flags)
    elif is_zip and _is_plain_table(flags):
        model, counts = _plain_table(flags, methods)
    else:
        model = build_model(model_named(flags["model"].lower()), flags)
        counts = read_counts({**flags, "kind": flags["kind"] or ("ratings" if model.name == "nnm" else None)})
    return model, counts if flags.get("unknown") is None else counts.hide(flags["unknown"])


def _opened(flags: Flags) -> "Table":
    """DATA, for a model whose reading of it depends on its columns."""
    from zipfact.counts.sources import as_table

    names = [flags[name] for name in ("value", "user_column", "item_column", "offset")]
    names += [name for option in _COLUMN_LISTS for name in names_in(flags[option])]
    return as_table(flags["data"], names=names, header=flags["header"], wide=flags.get("wide"), layer=flags["value"])


def _is_plain_table(flags: Flags) -> bool:
    """Whether each row is one observation, as for a regression, and not a user and item pair."""
    if _given(flags, (*_COLUMN_LISTS, "offset")):
        return True
    if flags["value"] is None or _given(flags, ("user_column", "item_column", "items")):
        return False
    return len(flags["data"].roles({"user": None, "item": None})) < 2


def _plain_table(flags: Flags, methods: list[str]) -> tuple["zf.Model", "zf.Counts"]:
    if flags["value"] is None:
        raise InputError("Name the column of counts with --value.")
    # With no covariates this is the plain ZIP, which has more closed-form methods.
    is_plain = not _given(flags, (*_COLUMN_LISTS, "offset")) and {"cavi", "gibbs"} & set(methods)
    model = build_model(zf.models.ZIP if is_plain else zf.models.ZIPRegression, flags)
    return model, zf.Counts.from_rows(flags["data"], value=flags["value"], covariates=getattr(model, "columns", ()))


def names_in(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def build_model(model: type["zf.Model"], flags: Flags) -> "zf.Model":
    settings = _given(flags, _MODEL) | {name: names_in(text) for name, text in _given(flags, _COLUMN_LISTS).items()}
    for setting in flags["settings"] or ():
        name, equals, text = setting.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as user_shape=0.1, not {setting!r}.")
        settings[name.strip().replace("-", "_")] = _parsed(text.strip())
    known = [field.name for field in fields(model) if field.repr]
    if unknown := [name for name in settings if name not in known]:
        raise InputError(f"{model.name} has no setting {listing(unknown)}. Its settings are {listing(known, most=30)}.")
    return model(**settings)


def build_methods(names: list[str], flags: Flags) -> list["Method"]:
    """Each method takes those of the flags that apply to it, and every flag must apply to one."""
    from zipfact.inference.methods import as_method

    options = {name: _parsed(str(value)) for name, value in _given(flags, _METHOD).items()}
    defaults = [as_method(name) for name in names]
    if unused := [f"--{name}" for name in options if not any(hasattr(method, name) for method in defaults)]:
        raise InputError(f"{' and '.join(unused)} cannot be used with {listing(names)}. Choose another method.")
    return [
        type(method)(**{name: value for name, value in options.items() if hasattr(method, name)}) for method in defaults
    ]


def _given(flags: Flags, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: flags[name] for name in names if flags.get(name) not in (None, [], ())}


def _parsed(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text
