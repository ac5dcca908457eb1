"""The public interface as lines of text. After a release, `python tests/surface.py` adds its new lines to the record.

A line is a name and its parameters. Those before * can be given by position, and = marks one that may be left out.
"""

import dataclasses
import inspect
from pathlib import Path

import typer

import zipfact as zf
from zipfact.cli import app

RECORD = Path(__file__).with_name("surface.txt")
MODULES = (zf, zf.models, zf.methods, zf.diagnostics, zf.plots, zf.studies)
# Their other members serve the updates and the drivers, and are as open to change as zipfact.experimental.
FACTOR_MEMBERS = "mean geometric_mean log_mean log_complement variance sd second_moment parameters draw"
MODEL_MEMBERS = "name sites quantities program declare observation blank_table"


def surface():
    found = {}
    for module in MODULES:
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            found[path] = _parameters(thing)
            for member in _members(thing) if inspect.isclass(thing) else ():
                found[f"{path}.{member}"] = _parameters(getattr(thing, member, None))
    for name, command in typer.main.get_command(app).commands.items():
        spelled = [(one, "" if one.required else "=") for one in command.params]
        arguments = [f"{one.name}{mark}" for one, mark in spelled if one.param_type_name == "argument"]
        options = [(one, mark) for one, mark in spelled if one.param_type_name == "option"]
        flags = [f"{flag}{mark}" for one, mark in options for flag in (*one.opts, *one.secondary_opts)]
        found[f"zipfact {name}"] = [*arguments, "*", *flags]
    return found


def _members(kind):
    own = {name for base in kind.__mro__ if base.__module__.startswith("zipfact") for name in vars(base)}
    if issubclass(kind, zf.Model):
        own &= set(MODEL_MEMBERS.split()) if kind is zf.Model else {"name"}
    elif hasattr(kind, "centred_on"):
        own &= set(FACTOR_MEMBERS.split())
    elif kind.__name__ in zf.methods.__all__:
        own &= {"name"}
    elif dataclasses.is_dataclass(kind):
        own |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in own if not name.startswith("_"))


def _parameters(thing):
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Exception)):
        return []
    groups = {True: [], False: []}
    for name, one in inspect.signature(thing).parameters.items():
        if name != "self" and not name.startswith("_"):
            optional = one.default is not one.empty or one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD)
            groups[one.kind is one.KEYWORD_ONLY].append(name + "=" * optional)
    return [*groups[False], "*", *groups[True]]


def released():
    lines = (line.partition(":") for line in RECORD.read_text().splitlines())
    return {name: parameters.split() for name, _, parameters in lines}


def breaks(old, new):
    """Each way in which a call that suited `old` could fail on `new`."""
    found = [f"{name} is gone" for name in old if name not in new]
    for name in old.keys() & new.keys():
        before, after = ([word.rstrip("=") for word in words] for words in (old[name], new[name]))
        by_position = before[: before.index("*")] if before else []
        found += [f"{name} lost {word}" for word in before if word not in after]
        if after[: len(by_position)] != by_position:
            found.append(f"{name} no longer begins with {' '.join(by_position)}")
        found += [f"{name} now needs {word}" for word in new[name] if word not in ("*", *old[name]) and word[-1] != "="]
    return sorted(found)


if __name__ == "__main__":
    now = surface()
    if RECORD.exists() and (broken := breaks(released(), now)):
        raise SystemExit("\n".join(broken))
    RECORD.write_text("".join(f"{name}: {' '.join(words)}".rstrip() + "\n" for name, words in now.items()))
