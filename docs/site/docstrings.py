"""Lets a docstring describe several arguments at once, as in "near, radius: ..."."""

import re
from typing import Any

import griffe

_NAMES = re.compile(r"^ {4}\w+(, \w+)+:", re.MULTILINE)


class SeveralNames(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """After a plain space, griffe would take the other names for the type of the first."""
        if obj.docstring:
            obj.docstring.value = _NAMES.sub(lambda names: names[0].replace(", ", ",\u00a0"), obj.docstring.value)
