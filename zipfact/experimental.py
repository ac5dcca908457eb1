"""What a model of your own is written with. Unlike the rest of zipfact, these may change between releases."""

from zipfact.inference.factors import Beta, Gamma, Point
from zipfact.inference.protocol import State, TwoSided, Updates
from zipfact.inference.zoo import register
from zipfact.models.base import FactorModel
from zipfact.models.likelihoods import poisson_factorization
from zipfact.models.observations import Poisson, ZeroInflated

__all__ = [
    "Beta",
    "FactorModel",
    "Gamma",
    "Point",
    "Poisson",
    "State",
    "TwoSided",
    "Updates",
    "ZeroInflated",
    "poisson_factorization",
    "register",
]
