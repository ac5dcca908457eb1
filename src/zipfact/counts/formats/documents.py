"""Topic models' corpora, with documents for users and terms for items: UCI's bag of words, and LDA-C."""

import re

import numpy as np
from scipy import sparse

from zipfact.counts.columns import Table
from zipfact.counts.files import File
from zipfact.counts.formats import market
from zipfact.counts.limits import require_shape
from zipfact.counts.matrices import numbered_table
from zipfact.errors import InputError

UCI_START = re.compile(r"\s*(\d+) *\n(\d+) *\n(\d+) *\n(?=\d+[ \t]+\d+[ \t]+\d)")
LDA_C_START = re.compile(r"(\s*0 *\n)*\s*\d+( +\d+:[\d.]+)+ *(\n|$)")
_DOCUMENT = re.compile(r"\s*(\d+)((?: +\d{1,15}:\d+(?:\.\d+)?)*)\s*")


def uci_table(file: File) -> Table:
    """Matrix Market but for the banner, with its three sizes on a line each."""
    text = UCI_START.sub(r"%%MatrixMarket matrix coordinate real general\n\n\1 \2 \3\n", file.text, count=1)
    return numbered_table(market.parsed(text, file.path, "UCI bag of words"), str(file.path), first=1)


def lda_c_table(file: File) -> Table:
    """A document a line: the number of its terms, then term:count for each."""
    documents = []
    for number, line in enumerate(file.text.split("\n"), start=1):
        if (match := _DOCUMENT.fullmatch(line)) and int(match[1]) == line.count(":"):
            documents.append(np.array(match[2].replace(":", " ").split(), float).reshape(-1, 2))
        elif line.strip():
            raise InputError(f"Line {number} of {file.path} is not LDA-C: a number of terms, then so many term:count.")
    terms, counts = np.concatenate(documents).T
    shape, rows = (len(documents), int(terms.max()) + 1), np.repeat(range(len(documents)), [*map(len, documents)])
    require_shape(file.path, shape, len(terms))
    return numbered_table(sparse.coo_array((counts, (rows, terms.astype(int))), shape=shape), str(file.path), first=0)
