"""Any function of polynomials: split on the discrete variables, then recognise what is left from its values.

Frameworks guard their logarithms with clamps, selections and rescalings, each in its own way. Recognising results
by their values needs no rule for any of these. What is not recognised becomes an opaque atom.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse
from scipy.special import gammaln

from zipfact.inference.elementwise.atoms import IMPOSSIBLE, LOG_ZERO, N_PROBES, Atoms, Unreadable, incidence
from zipfact.inference.elementwise.terms import MAX_POWER, Terms, keys_of, runs
from zipfact.models.core.namespace import Array

_MAX_CASES = 1024  # of one entry
_MAX_BASIS = N_PROBES - 16
_BLOCK_ROWS = 20_000
_MAX_SOLVED = 100
_GUARD = 1e-8  # a constant this small, added under a logarithm, is there to keep it finite


def elementwise(function: Callable[..., Array], *arguments: Array) -> Terms:
    """`function`, of NumPy arrays, in each entry. At least one argument is `Terms`."""
    model = next(argument for argument in arguments if isinstance(argument, Terms))
    parts = [model.as_terms(argument) for argument in arguments]
    shape = np.broadcast_shapes(*(part.shape for part in parts))
    origin, condition, cases = by_cases([part.broadcast_to(shape) for part in parts])
    if function is np.log:
        cases = [_unguarded(cases[0])]
    return (_recognised(function, cases) * condition).sum_into(origin, shape)


def merged(terms: Terms) -> Terms:
    """The same values with each case of each entry recognised afresh, or else as one opaque atom."""
    return elementwise(np.positive, terms)


def pick(source: Terms, position: Terms) -> Terms:
    """The entries of `source` at flat positions that depend on discrete sites."""
    origin, condition, (cases,) = by_cases([position])
    if cases.keys.any():
        raise Unreadable("it indexes by something other than a few discrete sites")
    places = np.bincount(cases.entry, cases.coefficient, cases.size).round().astype(int)
    return (source.take(np.clip(places, 0, source.size - 1)) * condition).sum_into(origin, position.shape)


def by_cases(parts: Sequence[Terms]) -> tuple[Array, Terms, list[Terms]]:
    """Enumerate each entry's discrete variables: each case's entry, its indicator, and the parts' values in it."""
    atoms, size = parts[0].atoms, parts[0].size
    origin, condition = np.arange(size), Terms.constant(atoms, np.ones(size))
    parts = [part.reshape([size]) for part in parts]
    indicators = sum((part.basis() for part in parts[1:]), parts[0].basis())[:, : atoms.n_logical].tocoo()
    pairs = np.unique(np.column_stack([indicators.row, indicators.col - atoms.part[indicators.col]]), axis=0)
    splittable = np.bincount(pairs[:, 0], np.log(atoms.width[pairs[:, 1]]), size) <= np.log(_MAX_CASES + 1)
    while True:
        lead = np.zeros(len(origin), int)  # in each case, an indicator of the unit to split on next
        for part in parts:
            np.maximum.at(lead, part.entry, np.where(part.slots < atoms.n_logical, part.slots, 0).max(axis=1))
        lead[(lead == LOG_ZERO) | ~splittable[origin]] = 0
        if not lead.any():
            return origin, condition, parts
        parent, state = runs(lead - atoms.part[lead], atoms.width[lead])
        origin, condition = origin[parent], condition.take(parent) * Terms.of_atoms(atoms, state)
        parts = [_given(part.take(parent), state) for part in parts]


def _given(terms: Terms, state: Array) -> Terms:
    """Each entry, given that its indicator in `state` is on."""
    atoms, on = terms.atoms, state[terms.entry, None]
    same_unit = (atoms.unit[np.where(terms.slots < atoms.n_logical, terms.slots, 0)] == atoms.unit[on]) & (on > 0)
    kept = ~(same_unit & (terms.slots != on)).any(axis=1)
    keys = np.where(same_unit, 0, terms.keys)
    return Terms.collected(atoms, terms.shape, terms.entry[kept], terms.coefficient[kept], keys[kept])


def _unguarded(terms: Terms) -> Terms:
    tiny = ~terms.keys.any(axis=1) & (np.abs(terms.coefficient) <= _GUARD)
    return terms.only(~(tiny & (terms.lengths[terms.entry] > 1)))


def _recognised(function: Callable[..., Array], parts: list[Terms]) -> Terms:
    atoms, size = parts[0].atoms, parts[0].size

    def evaluate(table: Array, these: list[Terms]) -> Array:
        return np.asarray(function(*(part.values(table) for part in these)), dtype=float)

    inputs = [part.values(atoms.probes) for part in parts]
    values = np.clip(np.asarray(function(*inputs), dtype=float), IMPOSSIBLE, -IMPOSSIBLE)
    basis = sum((part.basis() for part in parts[1:]), parts[0].basis())
    found: list[Terms] = []
    places: list[Array] = []
    left = np.ones(size, bool)

    def accept(rows: Array, result: Terms) -> None:
        found.append(result)
        places.append(rows)
        left[rows] = False

    if function is gammaln:
        accept(*_log_factorials(parts[0]))
    spread, largest = np.ptp(values, axis=1), np.abs(values).max(axis=1)
    rows = np.flatnonzero(left & ((spread <= 1e-13 * largest) | (basis.sum(axis=1) == 0)))
    accept(rows, Terms.constant(atoms, values[rows, 0]))
    for part, given in zip(parts, inputs, strict=True) if function is not np.positive else ():
        rows = np.flatnonzero(left & (values == given).all(axis=1))
        accept(rows, part.take(rows))
    for fit in (linear_in_statistics, _monomials):
        rows = np.flatnonzero(left)
        fitting, result = fit(atoms, values[rows], basis[rows])
        accept(rows[fitting], result.take(np.flatnonzero(fitting)))
    rows = np.flatnonzero(left & (largest < 1e-14))  # the rounding of a function that is 0
    accept(rows, Terms.constant(atoms, np.zeros(len(rows))))
    if left.any():
        rows = np.flatnonzero(left)
        these = [part.take(rows) for part in parts]
        numbers = atoms.add(lambda table: evaluate(table, these), basis[rows], evaluate(atoms.probes, these))
        accept(rows, Terms.of_atoms(atoms, numbers))
    return Terms.joined(found).take(np.argsort(np.concatenate(places)))


def _log_factorials(argument: Terms) -> tuple[Array, Terms]:
    """The entries that are a count plus 1, and their atoms log x!."""
    atoms, rest = argument.atoms, argument - 1.0
    slot = np.where(rest.slots[:, 0] < atoms.n_statistics, rest.slots[:, 0], 0)
    alone = (rest.lengths[rest.entry] == 1) & (rest.coefficient == 1) & (rest.keys.sum(axis=1) == keys_of(slot))
    chosen = alone & (atoms.log_factorial[slot] > 0)
    return rest.entry[chosen], Terms.of_atoms(atoms, atoms.log_factorial[slot[chosen]])


def linear_in_statistics(atoms: Atoms, values: Array, basis: sparse.csr_array) -> tuple[Array, Terms]:
    """Which rows of `values` at the probes are linear in the statistics that `basis` lists, and those polynomials."""
    counts, fitting = np.diff(basis.indptr), np.zeros(len(values), bool)
    smooth = (basis @ ~atoms.continuous == 0) & (np.abs(values) < -IMPOSSIBLE).all(axis=1)
    entries, coefficients, slots = [np.zeros(0, int)], [np.zeros(0)], [np.zeros(0, int)]
    for count in np.unique(counts[smooth & (counts > 0) & (counts <= _MAX_BASIS)]):
        alike = np.flatnonzero(smooth & (counts == count))
        for rows in np.array_split(alike, len(alike) // _BLOCK_ROWS + 1):
            columns = basis.indices[basis.indptr[rows, None] + np.arange(count)]
            fitting[rows], weights = _least_squares(atoms.probes[columns], values[rows])
            good = fitting[rows]
            entries.append(np.repeat(rows[good], count + 1))
            coefficients.append(weights[good].ravel())
            slots.append(np.pad(columns[good], [(0, 0), (0, 1)]).ravel())
    keys = keys_of(np.concatenate(slots).astype(np.int64))[:, None]
    return fitting, Terms.collected(atoms, (len(values),), np.concatenate(entries), np.concatenate(coefficients), keys)


def _least_squares(columns: Array, values: Array) -> tuple[Array, Array]:
    """From shapes (n, n_columns, n_probes) and (n, n_probes): which rows fit, and the weights, constant last."""
    scale = columns.std(axis=2)
    standard = (columns - columns.mean(axis=2, keepdims=True)) / scale[..., None]
    centred = values - values.mean(axis=1, keepdims=True)
    weights = np.linalg.solve(standard @ standard.swapaxes(1, 2), standard @ centred[..., None])[..., 0] / scale
    allowed = 1e-9 * centred.std(axis=1) + 1e-13 * np.abs(values).max(axis=1)
    halves = np.rint(2 * weights) / 2
    weights = np.where(np.abs(weights - halves) * scale <= allowed[:, None] / 10, halves, weights)
    rest = values - np.einsum("nc,ncp->np", weights, columns)
    constant = np.where(np.abs(rest.mean(axis=1)) <= allowed / 100, 0, rest.mean(axis=1))
    return np.ptp(rest, axis=1) <= allowed, np.column_stack([weights, constant])


def _monomials(atoms: Atoms, values: Array, basis: sparse.csr_array) -> tuple[Array, Terms]:
    """Which rows are a product of powers of positive variables, and those products."""
    sign = np.sign(values[:, :1])
    fitting, logs = linear_in_statistics(atoms, np.log(values * sign), basis)
    variable = logs.slots[:, 0] > 0
    powers, bases = logs.coefficient[variable], atoms.exponential[logs.slots[variable, 0]]
    entry = logs.entry[variable]
    fitting[entry[(bases == 0) | (2 * powers % 1 != 0) | (np.abs(powers) > MAX_POWER)]] = False
    lengths = np.bincount(entry, minlength=len(values))
    keys = np.zeros((len(values), lengths.max(initial=1)), np.int64)
    keys[runs(np.zeros_like(lengths), lengths)] = keys_of(bases, powers)
    scale = sign[:, 0] * np.exp(np.bincount(logs.entry[~variable], logs.coefficient[~variable], len(values)))
    return fitting, Terms.collected(atoms, (len(values),), np.arange(len(values)), scale, keys)


def whole(function: Callable[..., Array], arguments: Sequence[Terms], shape: tuple[int, ...]) -> Terms:
    """A function of whole arrays that has no rule of its own: affine if it acts so, and otherwise opaque."""
    flat, atoms = Terms.joined(arguments), arguments[0].atoms
    ends = np.cumsum([argument.size for argument in arguments])[:-1]

    def call(column: Array) -> Array:
        parts = zip(np.split(column, ends), arguments, strict=True)
        return np.ravel(function(*(part.reshape(argument.shape) for part, argument in parts))).astype(float)

    def each(inputs: Array) -> Array:
        return np.column_stack([call(column) for column in inputs.T])

    inputs = flat.values(atoms.probes)
    values = each(inputs)
    if (affine := _affine(call, flat, inputs, values)) is not None:
        return affine.reshape(shape)
    if len(arguments) > 1 and (solved := _linear_in_last(function, arguments, inputs, values)) is not None:
        return solved.reshape(shape)
    return merged(opaque(each, flat, values).reshape(shape))


def opaque(function: Callable[[Array], Array], arguments: Terms, values: Array) -> Terms:
    """An atom for each row of `function`, which maps (n_arguments, n_draws) to (n_rows, n_draws) and has `values`."""
    atoms, needed = arguments.atoms, np.unique(arguments.basis().indices)
    rows, columns = np.repeat(np.arange(len(values)), len(needed)), np.tile(needed, len(values))
    basis = incidence(rows, columns, (len(values), atoms.n_statistics))
    return Terms.of_atoms(atoms, atoms.add(lambda table: function(arguments.values(table)), basis, values))


def _linear_in_last(
    function: Callable[..., Array], arguments: Sequence[Terms], inputs: Array, values: Array
) -> Terms | None:
    """Such as a solve, whose matrix is then a function of the other arguments alone."""
    *others, last = arguments
    if last.size > _MAX_SOLVED:
        return None

    def matrix(*rest: Array) -> Array:
        return np.array([np.ravel(function(*rest, unit.reshape(last.shape))) for unit in np.eye(last.size)])

    *rest, vector = np.split(inputs[:, 0], np.cumsum([argument.size for argument in others]))
    found = vector @ matrix(*(part.reshape(argument.shape) for part, argument in zip(rest, others, strict=True)))
    if not np.allclose(found, values[:, 0], 1e-9, 1e-12):
        return None
    return (whole(matrix, others, (last.size, len(values))) * last.reshape([last.size, 1])).sum([0])


def _affine(call: Callable[[Array], Array], flat: Terms, inputs: Array, values: Array) -> Terms | None:
    if not np.allclose(call((inputs[:, 0] + inputs[:, 1]) / 2), (values[:, 0] + values[:, 1]) / 2, 1e-9, 1e-12):
        return None
    offset = call(np.zeros(flat.size))
    columns = [sparse.csc_array((call(np.eye(1, flat.size, at)[0]) - offset)[:, None]) for at in range(flat.size)]
    matrix = sparse.hstack(columns).tocoo()
    if not np.allclose(matrix @ inputs + offset[:, None], values, 1e-9, 1e-12):
        return None
    products: Terms = flat.take(matrix.col) * matrix.data
    return products.sum_into(matrix.row, offset.shape) + flat.as_terms(offset)
