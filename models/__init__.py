"""The zoo. Each model holds its settings, its generative program and what it predicts, and knows nothing of fitting."""

from zipfact.models.bpf import BPF
from zipfact.models.gr_zipf import GRZIPF
from zipfact.models.hpf import HPF
from zipfact.models.zip import ZIP

__all__ = ["BPF", "GRZIPF", "HPF", "ZIP"]
