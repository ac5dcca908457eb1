"""The zoo. Each model holds its settings, its generative program and what it predicts, and knows nothing of fitting."""

from zipfact.models.amp_zipf import AMPZIPF
from zipfact.models.bpf import BPF
from zipfact.models.gr_zipf import GRZIPF
from zipfact.models.hpf import HPF
from zipfact.models.hurdle import Hurdle
from zipfact.models.nbf import NBF
from zipfact.models.nmf import NMF
from zipfact.models.nnm import NNM
from zipfact.models.regional.model import Regional
from zipfact.models.stack import Stack
from zipfact.models.zip import ZIP
from zipfact.models.zip_regression import ZIPRegression
from zipfact.models.zipf import ZIPF

__all__ = [
    "AMPZIPF",
    "BPF",
    "GRZIPF",
    "HPF",
    "NBF",
    "NMF",
    "NNM",
    "ZIP",
    "ZIPF",
    "Hurdle",
    "Regional",
    "Stack",
    "ZIPRegression",
]
