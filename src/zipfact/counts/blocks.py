"""A table's pairs in blocks of users, one on each worker of a Dask cluster.

Everything on a cluster is a pure task, so Dask can work out again whatever a dead worker held.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, pairwise
from operator import attrgetter
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from zipfact.counts.table import Counts
from zipfact.errors import InputError

Client = Any  # of distributed, which is optional
Future = Any
Result = TypeVar("Result")

_SECONDS_FOR_A_WORKER = 60
_FEW = 4
_SCRAMBLER = np.uint64(0x9E3779B97F4A7C15)  # 2⁶⁴ over the golden ratio


def require_dask() -> ModuleType:
    try:
        import distributed
    except ImportError:
        raise InputError(
            'A cluster needs Dask. Add the dask extra with pip install ".[dask]" in the zipfact folder, or with '
            'pip install "dask[distributed]" anywhere.'
        ) from None
    module: ModuleType = distributed
    return module


def require_client(client: Client) -> None:
    if not isinstance(client, require_dask().Client) or client.asynchronous:
        raise InputError(
            f"client must be a blocking Dask client, such as distributed.Client(address), not {type(client).__name__}."
        )
    if client.status != "running":
        raise InputError(f"The Dask client is {client.status}. Connect a new one.")


@contextmanager
def explained() -> Iterator[None]:
    """Put the failures that Dask cannot mend into words."""
    from distributed import KilledWorker
    from distributed.client import ClosedClientError
    from distributed.comm import CommClosedError

    try:
        yield
    except KilledWorker:
        raise InputError(
            "One task has outlived several workers, most likely because they ran out of memory. "
            "Use more workers, give each more memory, or use fewer factors."
        ) from None
    except (CancelledError, ClosedClientError, CommClosedError) as error:
        raise InputError(
            "The Dask scheduler has stopped or dropped this work. Check that it is running, and start again."
        ) from error


def sent(client: Client, value: object, worker: str | None = None) -> Future:
    """A value as a task, which the scheduler can give out again. What is scattered is lost with its worker."""
    import dask

    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
        # The wrapper keeps Dask from searching the value for tasks.
        return submitted(client, attrgetter("value"), SimpleNamespace(value=value), worker=worker)


def submitted(client: Client, work: Callable[..., object], *arguments: object, worker: str | None = None) -> Future:
    """A task, for this worker as long as it lives."""
    where = {"workers": [worker], "allow_other_workers": True} if worker else {}
    return client.submit(work, *arguments, pure=False, **where)


def reduced(client: Client, merge: Callable[..., object], parts: Sequence[Future]) -> Sequence[Future]:
    """The parts merged in a fixed order until they are few, so that no worker has to fetch them all."""
    while len(parts) > _FEW:
        parts = [submitted(client, merge, *parts[at : at + _FEW]) for at in range(0, len(parts), _FEW)]
    return parts


def ready_workers(client: Client) -> list[str]:
    """The addresses of the workers, once there is one, provided that all of them run this zipfact."""

    def version() -> str:  # nested, so that it travels whole to a process that lacks zipfact
        try:
            return f"zipfact {__import__('zipfact').__version__}"
        except ImportError:
            return "no zipfact"

    try:
        client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
    except TimeoutError:
        raise InputError("The Dask scheduler has no workers. Start some with: dask worker ADDRESS") from None
    versions = {f"The worker {at}": found for at, found in client.run(version, on_error="ignore").items()}
    for process, found in {**versions, "The scheduler": client.run_on_scheduler(version)}.items():
        if found != version():
            raise InputError(f"{process} has {found}. Install {version()} on every worker and on the scheduler.")
    return sorted(client.nthreads())


class Sums(NamedTuple):
    """What is known of some users' pairs without them."""

    degrees: NDArray[Any]  # (n_users,): how many pairs each has
    checksums: NDArray[Any]  # (n_users,), of their items and values
    n_items: int
    total: float
    extremes: tuple[float, float]

    @classmethod
    def of(cls, block: sparse.csr_array) -> "Sums":
        mixed = (block.data.astype(float).view(np.uint64) + block.indices.astype(np.uint64)) * _SCRAMBLER
        running = np.append(np.uint64(0), np.cumsum(mixed ^ (mixed >> 32)))
        checksums = np.diff(running[block.indptr]).astype(np.uint32)
        return cls(np.diff(block.indptr), checksums, block.shape[1], float(block.data.sum()), extremes(block))

    @classmethod
    def joined(cls, parts: Sequence["Sums"]) -> "Sums":
        degrees, checksums, widths, totals, ranges = zip(*parts, strict=True)
        least, greatest = zip(*ranges, strict=True)
        return cls(np.hstack(degrees), np.hstack(checksums), widths[0], sum(totals), (min(least), max(greatest)))


class RowsElsewhere:
    """Stands in for the matrix of `Counts` whose pairs this process does not hold.

    It answers as a CSR matrix does: from its sums if it can, and otherwise through `tocsr`.
    """

    def __init__(self, sums: Sums) -> None:
        self.sums, self.indptr = sums, np.cumsum(np.append(0, sums.degrees), dtype=np.int64)
        self.shape, self.nnz = (len(sums.degrees), sums.n_items), int(self.indptr[-1])

    def tocsr(self) -> sparse.csr_array:
        raise InputError(
            "This needs all of the counts in one process, and these are spread over a cluster, where they can only be "
            "fitted. Read them with zipfact.read (without --scheduler)."
        )

    def sum(self, axis: int | None = None) -> Any:
        return self.sums.total if axis is None else self.tocsr().sum(axis)

    def __getitem__(self, rows: Any) -> sparse.csr_array:
        return self.tocsr()[rows]

    def __matmul__(self, other: Any) -> Any:
        return self.tocsr() @ other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(sparse.csr_array((1, 1)), name):
            raise AttributeError(name)
        return getattr(self.tocsr(), name)


class WorkerRows(RowsElsewhere):
    """The pairs as one CSR block on each worker.

    Attributes:
        users: the rows of each block.
        source: the matrix for a fit to keep, which outlives the cluster.
    """

    def __init__(self, client: Client, blocks: list[Future], workers: list[str], source: Any = None) -> None:
        self.client, self.blocks, self.workers, self.source = client, blocks, workers, source
        parts = self.each(Sums.of)
        super().__init__(Sums.joined(parts))
        self.users = [slice(*ends) for ends in pairwise(accumulate((len(part.degrees) for part in parts), initial=0))]

    @classmethod
    def of(cls, client: Client, matrix: sparse.csr_array) -> "WorkerRows":
        with explained():
            shares = shares_of(client, np.diff(matrix.indptr))
            blocks = [sent(client, matrix[users], worker) for worker, users in shares.items()]
        return cls(client, blocks, list(shares), matrix)

    def map(self, work: Callable[..., object], *arguments: Any) -> list[Future]:
        """A task beside each block. An argument that is a list has an entry for each block; others go to all."""
        each = [given if isinstance(given, list) else [given] * len(self.workers) for given in arguments]
        return [submitted(self.client, work, *own, worker=at) for at, *own in zip(self.workers, *each, strict=True)]

    def each(self, work: Callable[..., Result], *arguments: object) -> list[Result]:
        with explained():
            tasks = self.map(work, self.blocks, *(sent(self.client, given) for given in arguments))
            results: list[Result] = self.client.gather(tasks)
        return results

    def rehouse(self) -> None:
        """Hand the blocks of dead workers to any that have joined since."""
        alive = self.client.nthreads()
        idle = sorted(alive.keys() - self.workers)
        self.workers = [idle.pop() if idle and worker not in alive else worker for worker in self.workers]


def shares_of(client: Client, degrees: NDArray[Any]) -> dict[str, slice]:
    """A run of users for each worker, with about equal work. Where users are few, some workers get none."""
    workers, work = ready_workers(client), np.cumsum(np.append(0, degrees + 1))
    ends = np.unique(np.searchsorted(work, np.linspace(0, work[-1], len(workers) + 1)))
    return {worker: slice(*pair) for worker, pair in zip(workers, pairwise(ends.tolist()), strict=False)}


def at_hand(counts: Counts) -> Counts:
    """Counts that this process gave to the workers, with its own matrix again. Any others stay as they are."""
    was_sent = isinstance(counts.matrix, WorkerRows) and sparse.issparse(counts.matrix.source)
    return replace(counts, matrix=counts.matrix.source) if was_sent else counts


def each_block(matrix: Any, work: Callable[..., Result], *arguments: object) -> list[Result]:
    """`work(block, *arguments)` for the blocks of users in order, wherever they are. A matrix is a single block."""
    return matrix.each(work, *arguments) if isinstance(matrix, WorkerRows) else [work(matrix.tocsr(), *arguments)]


def mapped(matrix: Any, work: Callable[..., sparse.csr_array], argument: object) -> Any:
    """The matrix with `work(block, argument)` for each block, left where it is."""
    if not isinstance(matrix, WorkerRows):
        return work(matrix.tocsr(), argument)
    blocks = matrix.map(work, matrix.blocks, sent(matrix.client, argument))
    return WorkerRows(matrix.client, blocks, matrix.workers)


def extremes(matrix: Any) -> tuple[float, float]:
    """The least and the greatest stored value: infinity and 0 if there is none."""
    if isinstance(matrix, RowsElsewhere):
        return matrix.sums.extremes
    return float(matrix.data.min(initial=np.inf)), float(matrix.data.max(initial=0))
