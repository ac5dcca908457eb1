"""What a model of your own is written with. Unlike the rest of zipfact, these may change between releases."""

from zipfact.inference.posterior.families import Beta, Dirichlet, Gamma, Normal, Point
from zipfact.inference.protocol import State, TwoSided, Updates
from zipfact.inference.registry import register
from zipfact.inference.updates.zipf import ExposureUpdates, register_exposure
from zipfact.models.core.base import FactorModel
from zipfact.models.core.likelihoods import pin, poisson_factorization, split
from zipfact.models.core.observations import Poisson, ZeroInflated
from zipfact.models.zipf import Exposure

__all__ = [
    "Beta",
    "Dirichlet",
    "Exposure",
    "ExposureUpdates",
    "FactorModel",
    "Gamma",
    "Normal",
    "Point",
    "Poisson",
    "State",
    "TwoSided",
    "Updates",
    "ZeroInflated",
    "pin",
    "poisson_factorization",
    "register",
    "register_exposure",
    "split",
]
