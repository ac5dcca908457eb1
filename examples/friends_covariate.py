"""HPF with a covariate: do people listen to what their friends do? docs/covariate.md walks through it.

    python examples/friends_covariate.py user_artists.dat user_friends.dat

The files are those of the Last.fm data set of HetRec 2011 (Cantador, Brusilovsky and Kuflik).
"""

import sys

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import sparse

import zipfact as zf


def social_hpf(listens, friends, factors):
    """friends[u, i] is how many of u's friends listen to the artist i."""
    n_users, n_items = listens.shape
    with numpyro.plate("users", n_users):
        activity = numpyro.sample("activity", dist.Gamma(0.3, 0.3))
        theta = numpyro.sample("theta", dist.Gamma(0.3, activity[:, None]).expand([n_users, factors]).to_event(1))
        influence = numpyro.sample("influence", dist.Gamma(1.0, 20.0))
    with numpyro.plate("items", n_items):
        popularity = numpyro.sample("popularity", dist.Gamma(0.3, 0.3))
        beta = numpyro.sample("beta", dist.Gamma(0.3, popularity[:, None]).expand([n_items, factors]).to_event(1))
    rate = theta @ beta.T + influence[:, None] * friends
    numpyro.sample("listens", dist.Poisson(rate).to_event(2), obs=listens)


listens = zf.read(sys.argv[1], kind="binary")
pairs = pd.read_csv(sys.argv[2], sep=None, engine="python", dtype=str)
ends = np.array([listens.users.get_indexer(pairs[column]) for column in pairs.columns[:2]])
ends = ends[:, (ends >= 0).all(axis=0)]
graph = sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), (len(listens.users),) * 2)
data = {"listens": listens, "friends": graph @ listens.matrix, "factors": 20}

print(zf.formulas(social_hpf, data))

fit = zf.fit(zf.Custom(social_hpf), data)
influence = fit.to_frames()["influence"]["mean"]
print(fit, f"in {fit.seconds:.0f} s")
print(f"Friends account for {influence @ data['friends'].sum(axis=1) / listens.total:.0%} of the listens.")
print(zf.recommend(fit, influence.idxmax(), n=5))

items = np.argsort(-listens.matrix.sum(axis=0), kind="stable")[:15]
users = np.argsort(-graph.sum(axis=1), kind="stable")[:25]
core = {"listens": listens.matrix[users][:, items], "friends": data["friends"][users][:, items], "factors": 2}
print(zf.compare(zf.Custom(social_hpf), core, methods=["cavi", "gibbs", "numpyro-nuts"]))
