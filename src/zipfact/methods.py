"""Methods with their options, for `fit(..., method=...)` and `compare(..., methods=[...])`."""

from zipfact.inference.methods import CAVI, EM, SVI, Gibbs, NumPyroNUTS, NumPyroSVI, PyroNUTS, PyroSVI

__all__ = ["CAVI", "EM", "SVI", "Gibbs", "NumPyroNUTS", "NumPyroSVI", "PyroNUTS", "PyroSVI"]
