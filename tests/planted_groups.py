"""A table with planted groups, for the tests of stacks."""

import numpy as np
import pandas as pd

import zipfact as zf

USERS, ITEMS, GROUPS = 240, 90, 6


def clubs(described=False, placed=False):
    """Each user keeps to the items of one group, and with places mostly to one of two towns. Item 89 has no pairs."""
    rng, user, item = np.random.default_rng(0), np.arange(USERS)[:, None], np.arange(ITEMS)
    rates = np.where(user % GROUPS == item % GROUPS, 0.8, 0.02) * (item < ITEMS - 1)
    columns = {"item": item}
    if placed:
        rates = rates * np.where((user < USERS / 2) == (item < ITEMS / 2), 2, user % 5 == 0)
        columns |= {"region": np.where(item < ITEMS / 2, "Leeds", "York"), "lat": 53 + item / 100, "lon": -1.0}
    if described:
        columns |= {"tags": [f"group-{at % GROUPS}" for at in item], "title": [f"Volume {at % 4:02}" for at in item]}
    return zf.Counts.from_sparse(rng.poisson(rates), items=pd.DataFrame(columns) if len(columns) > 1 else None)
