"""Matrix Market, alone or in a 10x folder."""

import io
import re
from pathlib import Path
from typing import Any

from zipfact.counts.columns import Table
from zipfact.counts.files import File, FilePath, parsing
from zipfact.counts.formats.delimited import text_grid
from zipfact.counts.limits import require_pairs, require_shape
from zipfact.counts.matrices import numbered_table, ten_x_table
from zipfact.errors import InputError, listing

START = re.compile(r"\s*%%matrixmarket", re.IGNORECASE)
_TEN_X_MATRIX = re.compile(r"(.*)matrix\.mtx(\.gz)?")
_NOT_IN_A_NUMBER = re.compile(r"[^0-9eE.+\-\s]")


def table(file: File) -> Table:
    """Rows are users; but beside 10x's lists of barcodes and features, columns are cells, and those are the users."""
    path, matrix = file.path, parsed(file.text.lstrip(), file.path, "Matrix Market")
    if not (beside := lists_beside(path)):
        return numbered_table(matrix, str(path), first=1)
    if lacking := {"barcodes", "features"} - beside.keys():
        raise InputError(f"There is no {lacking.pop()}.tsv beside {path}. A 10x folder needs barcodes and features.")
    barcodes, features = (text_grid(File(at, encoding=file.encoding).text, at, "\t")[0] for at in beside.values())
    if matrix.shape != (len(features), len(barcodes)):
        raise InputError(
            f"{path} has {matrix.shape[0]:,} rows and {matrix.shape[1]:,} columns, but {len(features):,} features and "
            f"{len(barcodes):,} barcodes are listed beside it. Take all three files from one run, without headers."
        )
    return ten_x_table(matrix, barcodes[0], features[0], features.get(1), features.get(2), file)


def ten_x_matrix(folder: Path) -> Path | None:
    """The matrix of a 10x folder."""
    found = sorted(file.name for file in folder.glob("[!.]*") if _TEN_X_MATRIX.fullmatch(file.name))
    if len({name.removesuffix(".gz") for name in found}) > 1:
        raise InputError(f"{folder} holds several matrices: {listing(found)}. Give the path of one.")
    return folder / found[0] if found else None


def lists_beside(matrix: FilePath) -> dict[str, Path]:
    """10x's barcodes, then its features, which were once called genes. Archives put a sample's name before each."""
    match = _TEN_X_MATRIX.fullmatch(Path(matrix).name)
    names = [(name, end) for name in ("barcodes", "genes", "features") for end in (".gz", "") if match]
    paths = [(name, Path(matrix).with_name(f"{match and match[1]}{name}.tsv{end}")) for name, end in names]
    return {name.replace("genes", "features"): path for name, path in paths if path.is_file()}


def parsed(text: str, path: FilePath, form: str) -> Any:
    from scipy.io import mminfo, mmread

    # SciPy reads as much of a number as suits the header, so 1.5 as an integer and 1,5 as anything would be 1.
    banner, _, rest = text.partition("\n")
    body = re.match(r"(\s*%.*)*", rest).end()  # type: ignore[union-attr]
    if stray := _NOT_IN_A_NUMBER.search(rest, body):
        line = rest.count("\n", 0, stray.start()) + 2
        raise InputError(f"Line {line} of {path} has {stray[0]!r}. Write plain numbers with spaces between them.")
    words = re.sub(r"\S*integer", "real", banner.lower()).split()[1:]
    raw = f"%%MatrixMarket {' '.join(words)}\n{rest[body:].strip()}\n".encode()
    with parsing(path, form):
        n_rows, n_columns, entries, *_ = mminfo(io.BytesIO(raw))
        entries = n_rows * n_columns if "array" in words else entries
        require_pairs(path, entries, len(raw))
        require_shape(path, (n_rows, n_columns), entries)
        return mmread(io.BytesIO(raw), spmatrix=False)
