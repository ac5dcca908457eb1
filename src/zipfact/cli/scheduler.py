"""The connection that --scheduler asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zipfact.errors import InputError


@contextmanager
def connected(scheduler: str | None, model: str | None, methods: list[str], device: str) -> Iterator[Any]:
    """A Dask client of this scheduler, or None if there is none. What a cluster cannot do is refused first."""
    if scheduler is None:
        yield None
        return
    from zipfact.counts.blocks import require_dask
    from zipfact.inference.placement import require_for_cluster
    from zipfact.inference.registry import model_named

    require_for_cluster(model_named((model or "regional").lower()), next(iter(methods), None), device)
    distributed = require_dask()
    remedy = "Give the address that dask scheduler prints, as tcp://HOST:PORT, and check that it is running."
    if not scheduler.strip():  # Dask would start a cluster of its own
        raise InputError(f"--scheduler is empty. {remedy}")
    try:
        client = distributed.Client(scheduler.strip(), set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {scheduler!r}. {remedy}") from error
    with client:
        yield client
