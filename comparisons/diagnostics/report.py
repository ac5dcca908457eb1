"""`report`: one self-contained page on a fit, a comparison or an audit, with the verdict first."""

from zipfact.comparisons.diagnostics.auditing import Audit, audit
from zipfact.comparisons.diagnostics.comparing import Comparison
from zipfact.comparisons.diagnostics.samples import scored_cells
from zipfact.comparisons.diagnostics.subjects import generator, require_table_fit
from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.fit import Fit
from zipfact.writing import FilePath, atomic_write, require_writable


def report(subject: Fit | Comparison | Audit, path: FilePath, *, counts: Counts | None = None, seed: int = 0) -> None:
    """Write one HTML page: a verdict in plain words, then the tables and plots of every check that applies.

    Args:
        counts: the original table, if the fit was made to `hold_out(counts)`. A comparison keeps its own.
    """
    if not isinstance(subject, Fit | Comparison | Audit):
        raise InputError(f"A report is of a Fit or a Comparison or an Audit, not {type(subject).__name__}.")
    require_writable(path)
    rng = generator(seed)
    if isinstance(subject, Fit) and subject.model.is_ensemble:  # to which no other check applies
        subject = audit(subject, seed=seed)
    from zipfact.comparisons.diagnostics.page import fit_of, render  # loads matplotlib

    if counts is not None:
        require_table_fit(fit := fit_of(subject))
        scored_cells(fit, counts, 10, rng)  # a wrong table is an error, not a skipped check

    page = render(subject, counts, seed)
    with atomic_write(path) as stream:
        stream.write(page.encode(errors="backslashreplace"))
