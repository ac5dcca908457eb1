"""From an annotated function to a Click command. A parameter that is a record gives a flag for each of its fields."""

import sys
from collections.abc import Callable
from contextvars import copy_context
from dataclasses import is_dataclass
from inspect import Parameter, signature
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin

import click

_STOPPED_BY_CTRL_C = 130  # as shells report it


class Argument(NamedTuple):
    metavar: str
    help: str = ""


class Option:
    """The flag is named for its parameter, unless `flags` are given. `settings` are those of `click.Option`."""

    def __init__(self, *flags: str, **settings: Any) -> None:
        self.flags, self.settings = flags, settings


class Command(click.Command):
    """Each parameter is a record, or `Annotated` with an `Argument` or an `Option`. A list takes several values."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function, own = function, signature(function).parameters
        self._records: dict[str, Any] = {
            name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)
        }
        self._plain = own.keys() - self._records.keys()
        spread = (
            signature(self._records[name]).parameters.values() if name in self._records else [own[name]] for name in own
        )
        self._parameters = {one.name: one for group in spread for one in group}
        flags = list(map(_as_click, self._parameters.values()))
        super().__init__(function.__name__.replace("_", "-"), callback=self._run, params=flags, help=function.__doc__)

    def _run(self, **values: Any) -> None:
        values = {name: list(value) or None if isinstance(value, tuple) else value for name, value in values.items()}
        arguments = {name: values[name] for name in self._plain}
        for name, record in self._records.items():
            arguments[name] = record(**{field: values[field] for field in signature(record).parameters})
        try:
            copy_context().run(self._function, **arguments)  # so that `stay_as_private_as` ends with the command
        except KeyboardInterrupt:
            sys.exit(_STOPPED_BY_CTRL_C)

    def format_help_text(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_help_text(ctx, formatter)
        notes = (get_args(one.annotation)[1] for one in self._parameters.values())
        if arguments := [(note.metavar, note.help) for note in notes if isinstance(note, Argument) and note.help]:
            with formatter.section("Arguments"):
                formatter.write_dl(arguments)


def _as_click(parameter: Parameter) -> click.Parameter:
    kind, note = get_args(parameter.annotation)
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind  # without None
    is_list, is_required = get_origin(kind) is list, parameter.default is Parameter.empty
    kind = get_args(kind)[0] if is_list else kind
    settings: dict[str, Any] = {"type": click.Path(path_type=Path) if kind is Path else kind, "required": is_required}
    if isinstance(note, Argument):
        shown = note.metavar if is_required else f"[{note.metavar}]"
        return click.Argument([parameter.name], nargs=-1 if is_list else 1, metavar=shown, **settings)
    if not (is_required or is_list):
        settings |= {"default": parameter.default, "show_default": kind is not bool}
    flag = parameter.name.replace("_", "-")
    flags = note.flags or [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"]
    settings |= {"is_flag": True} if kind is bool else {"multiple": is_list}
    return click.Option([*flags, parameter.name], **settings | note.settings)
