"""The checkpoint that `zipfact fit -o MODEL` keeps beside MODEL until that is saved."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zipfact as zf
from zipfact.writing import stay_as_private_as

if TYPE_CHECKING:
    from zipfact.inference.methods import Method


def checkpoint_of(output: Path) -> Path:
    return Path(f"{output}.checkpoint")


def fit_and_save(
    model: "zf.Model", counts: "zf.Counts", method: "Method | None", output: Path | None, **options: Any
) -> "zf.Fit":
    """`options` are those of `zipfact.fit`, but for the checkpoint."""
    if output is None and (options["resume"] or options["checkpoint_every"] is not None):
        raise zf.InputError("--resume and --checkpoint-every need -o MODEL, beside which the checkpoint is kept.")
    path = None if output is None or model.is_ensemble else checkpoint_of(output)
    if path and options["resume"] and not path.exists():
        warnings.warn(f"There is no checkpoint {path}, so the fit starts anew.", zf.InputWarning, stacklevel=2)
    for earlier in filter(None, (output, path)):
        stay_as_private_as(earlier)
    with _set_aside(None if options["resume"] else path):
        try:
            fitted = zf.fit(model, counts, method=method, checkpoint=path, **options)
            if output is not None:
                _save(fitted, output, path)
        except KeyboardInterrupt:
            nothing = "No checkpoint had been written." if path else "Nothing was kept: that needs -o MODEL."
            if model.is_ensemble:
                nothing = f"A {model.name} keeps no checkpoint. --budget SECONDS bounds its time."
            print(f"Stopped. {_whereabouts(path) or nothing}", file=sys.stderr)
            raise
    if path:
        path.unlink(missing_ok=True)
    return fitted


def _save(fitted: "zf.Fit", output: Path, checkpoint: Path | None) -> None:
    try:
        fitted.save(output)
    except zf.InputError as error:
        raise zf.InputError(f"{error} {_whereabouts(checkpoint)}".rstrip()) from None


def _whereabouts(path: Path | None) -> str:
    if path is None or not path.exists():
        return ""
    return f"The fit so far is in {path}, which serves as a MODEL. To finish it, run the same command with --resume."


@contextmanager
def _set_aside(path: Path | None) -> Iterator[None]:
    """Forgetting --resume must not cost the work that it would have resumed."""
    if path is None or not path.is_file():
        yield
        return
    aside = path.replace(path.with_name(f"{path.name}.old"))
    warnings.warn(
        f"Without --resume the fit starts anew. If it gets under way, the earlier checkpoint is kept as {aside}.",
        zf.InputWarning,
        stacklevel=2,
    )
    try:
        yield
    finally:
        if not path.exists():  # nothing has taken its place, as when a setting was refused
            aside.replace(path)
