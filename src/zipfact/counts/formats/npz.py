"""SciPy's npz."""

import io
import zipfile
from math import prod

import numpy as np
from scipy import sparse

from zipfact.counts.columns import Table
from zipfact.counts.files import File, parsing
from zipfact.counts.limits import require_pairs, require_shape
from zipfact.counts.matrices import checked, numbered_table


def table(file: File) -> Table:
    path, raw = file.path, file.raw
    with parsing(path, "SciPy npz"), zipfile.ZipFile(io.BytesIO(raw)) as archive:
        for member in archive.infolist():
            # NumPy makes room for an array on the word of its header.
            with archive.open(member) as stream:
                is_first = np.lib.format.read_magic(stream) == (1, 0)
                reader = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
                shape, _, dtype = reader(stream)
            require_pairs(path, prod(shape), member.file_size // max(dtype.itemsize, 1))
        with np.load(io.BytesIO(raw), allow_pickle=False) as arrays:
            require_shape(path, tuple(arrays["shape"].tolist()), arrays["data"].size)
        matrix = checked(sparse.load_npz(io.BytesIO(raw)))
    return numbered_table(matrix, str(path), first=0)
