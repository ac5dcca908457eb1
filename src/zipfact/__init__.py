"""Poisson factorization models for sparse counts, fitted by closed-form kernels and by NumPyro and Pyro."""

import lazy_loader

__version__ = "0.1.0"
# Names load on first use, so that `zipfact --help` does not wait for pandas and numba. __init__.pyi lists them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
