"""The experiments of Simchowitz's paper, and those that it left open, for your own data.

Each takes the keywords `factors`, for every model; `core`, the (users, items) to cut the table down to; and `sweeps`,
`threads` and `seed`, as for `zipfact.fit`.
"""

from zipfact.comparisons.studies.likelihood import likelihood_curves
from zipfact.comparisons.studies.ranking import item_means, ranking
from zipfact.comparisons.studies.ratings import random_ratings
from zipfact.comparisons.studies.regions import geography, hold_outs
from zipfact.comparisons.studies.study import Study

__all__ = ["Study", "geography", "hold_outs", "item_means", "likelihood_curves", "random_ratings", "ranking"]
