"""The checkpoint that `zipfact fit -o MODEL` keeps beside MODEL until that is saved."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zipfact as zf

if TYPE_CHECKING:
    from zipfact.inference.methods import Method

_STOPPED_BY_CTRL_C = 130  # as shells report it


@contextmanager
def checkpointed(
    model: "zf.Model", method: "Method", output: Path | None, resume: bool, every: float | None
) -> Iterator[dict[str, Any]]:
    """Yield the options for `zipfact.fit`. The body fits and saves; the checkpoint is removed only if it does both."""
    from zipfact.inference.fitting import keeps_work

    is_asked = resume or every is not None
    if output is None and is_asked:
        raise zf.InputError("--resume and --checkpoint-every need -o MODEL, beside which the checkpoint is kept.")
    path = Path(f"{output}.checkpoint") if output and (is_asked or keeps_work(model, method)) else None
    if path and resume and not path.exists():
        warnings.warn(f"There is no checkpoint {path}, so the fit starts from the beginning.", zf.InputWarning, 2)
    was_set_aside = path is not None and not resume and _set_aside(path)
    try:
        yield {"checkpoint": path, "checkpoint_every": every, "resume": resume}
    except KeyboardInterrupt:
        if path and path.exists():
            message = f"The fit so far is in {path}, which serves as a MODEL. The same command with --resume ends it."
        elif path:
            message = "This run had not written a checkpoint."
        else:
            message = f"Nothing was kept: {f'{method.name} has no checkpoints' if output else 'that needs -o MODEL'}."
        print(f"Stopped. {message}", file=sys.stderr)
        sys.exit(_STOPPED_BY_CTRL_C)
    else:
        if path:
            path.unlink(missing_ok=True)
            was_set_aside = False
    finally:
        if path and was_set_aside and not path.exists():  # nothing took its place, as when a setting was refused
            _aside(path).replace(path)


def _aside(path: Path) -> Path:
    return path.with_name(f"{path.name}.old")


def _set_aside(path: Path) -> bool:
    """Forgetting --resume must not cost the work that it would have resumed."""
    if not path.is_file():
        return False
    path.replace(_aside(path))
    warnings.warn(
        f"Without --resume the fit starts anew. The checkpoint of an unfinished one is now {_aside(path)}.",
        zf.InputWarning,
        stacklevel=2,
    )
    return True
