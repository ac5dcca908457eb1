"""What `fit` does differently when it is given a Dask client."""

from dataclasses import replace
from os import PathLike
from typing import Any

from zipfact.counts.blocks import Client, WorkerRows, require_client
from zipfact.counts.shards import read_again, read_for
from zipfact.counts.stored import FileRows
from zipfact.counts.table import Counts
from zipfact.errors import InputError, listing
from zipfact.inference.methods import CAVI, Method
from zipfact.inference.registry import ON_CLUSTER, as_method, binding_of
from zipfact.models.core.base import require_model


def for_cluster(client: Client | None, model: object, counts: Any, method: str | Method | None, device: str) -> Any:
    """The counts, read if they are a path, once it is certain that a cluster can do what is asked."""
    matrix = counts.matrix if isinstance(counts, Counts) else None
    if isinstance(matrix, WorkerRows) and matrix.client is not client:
        raise InputError(
            "These counts are held by a cluster's workers. Give fit the client that read them, as client=."
        )
    if client is not None:
        require_client(client)
        if isinstance(model, type | str):
            require_model(model)
        require_for_cluster(type(model), method, device)
    if isinstance(matrix, FileRows):
        return replace(counts, matrix=matrix.tocsr() if client is None else read_again(client, matrix))
    return read_for(client, counts) if client is not None and isinstance(counts, str | PathLike) else counts


def require_for_cluster(model: type, method: str | Method | None, device: str) -> None:
    method = as_method(method or "cavi")
    if not isinstance(method, CAVI) or not (model in ON_CLUSTER or binding_of(model)):
        raise InputError(
            f"A cluster runs cavi on {listing(one.name for one in ON_CLUSTER)} and programs, not {method.name} on "
            f"{getattr(model, 'name', model.__name__)}. Choose one of those, or leave out --scheduler "
            "(client= in Python)."
        )
    if device == "gpu":
        raise InputError("A cluster's workers fit on their CPUs. Choose either the device gpu or the cluster.")


def spread(counts: Counts, client: Client | None) -> Counts:
    """The counts with their pairs on the workers, if there are any."""
    if client is None or isinstance(counts.matrix, WorkerRows):
        return counts
    return replace(counts, matrix=WorkerRows.of(client, counts.matrix))


def kept(counts: Counts) -> Counts:
    """The counts as a fit keeps them, with no tie to a cluster."""
    return replace(counts, matrix=counts.matrix.source) if isinstance(counts.matrix, WorkerRows) else counts
