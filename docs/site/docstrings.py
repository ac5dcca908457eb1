"""What the reference needs in order to read our source."""

import re
from typing import Any

import griffe

import zipfact

_NAMES = re.compile(r"^ {4}\w+(, \w+)+:", re.MULTILINE)


class SeveralNames(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """In "near, radius: ...", after a plain space, griffe would take the other names for the type of the first."""
        if obj.docstring:
            obj.docstring.value = _NAMES.sub(lambda names: names[0].replace(", ", ",\u00a0"), obj.docstring.value)


class LazyNames(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **_: Any) -> None:
        """lazy_loader makes `__all__` on import, where reading the source does not see it."""
        pkg.exports = list(zipfact.__all__)
        for name in zipfact.__all__:
            pkg.members[name].runtime = True
