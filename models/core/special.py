"""SciPy's special functions, loaded when one is first called. Loading them is slow, and lists need none."""

from collections.abc import Callable
from typing import Any

import scipy


def __getattr__(name: str) -> Callable[..., Any]:
    if name.startswith("_"):
        raise AttributeError(name)

    def deferred(*arguments: Any, **options: Any) -> Any:
        return getattr(scipy.special, name)(*arguments, **options)

    return deferred
