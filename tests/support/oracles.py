"""The models written out a second time, densely and in SciPy, to hold the programs and the updates against."""

import numpy as np
from scipy import stats
from scipy.special import expit


def gamma(value, shape, rate):
    return stats.gamma.logpdf(value, shape, scale=1 / np.asarray(rate)).sum()


def dirichlet(value, concentration):
    size = value.shape[-1]
    return stats.dirichlet.logpdf(value.reshape(-1, size).T, np.full(size, concentration)).sum()


def log_prior(m, s):
    if m.name == "zip":
        return stats.beta.logpdf(s["gate"], m.gate_shape, m.open_shape) + gamma(s["rate"], m.rate_shape, m.rate_rate)
    if m.name in ("hpf", "nbf", "hurdle"):
        total = (
            gamma(s["user_rate"], m.user_rate_shape, m.user_rate_shape / m.user_rate_mean)
            + gamma(s["item_rate"], m.item_rate_shape, m.item_rate_shape / m.item_rate_mean)
            + gamma(s["user_taste"], m.user_shape, s["user_rate"][:, None])
            + gamma(s["item_taste"], m.item_shape, s["item_rate"][:, None])
        )
        if m.name == "nbf":
            total += stats.beta.logpdf(s["user_dispersion"], m.repeat_shape, m.stop_shape).sum()
        if m.name == "hurdle":
            total += gamma(s["user_size"], m.user_size_shape, m.user_size_shape)
            total += gamma(s["item_size"], m.item_size_shape, m.item_size_shape)
            total += gamma(s["hazard"], m.hazard_shape, m.hazard_rate)
        return total
    if m.name == "nnm":
        return dirichlet(s["user_taste"], m.user_concentration) + dirichlet(s["item_taste"], m.item_concentration)
    total = gamma(s["user_taste"], m.user_shape, m.user_rate) + gamma(s["item_taste"], m.item_shape, m.item_rate)
    if m.name == "gr-zipf":
        total += gamma(s["user_community"], m.user_community_shape, m.user_community_rate)
        total += gamma(s["item_community"], m.item_community_shape, m.item_community_rate)
        total += gamma(s["user_weight"], m.user_weight_shape, m.user_weight_rate)
        total += gamma(s["item_weight"], m.item_weight_shape, m.item_weight_rate)
    if m.name == "zipf":
        total += stats.beta.logpdf(s[m.plug_in.site], m.exposed_shape, m.hidden_shape).sum()
    if m.name == "regional":
        total += gamma(s["user_exposure"], m.exposure_shape, m.exposure_rate)
        total += gamma(s["item_popularity"], m.popularity_shape, m.popularity_shape)
        total += gamma(s["item_pull"], m.pull_shape, m.pull_shape)
    if m.name == "amp-zipf":
        for side in ("user", "item"):
            total += stats.dirichlet.logpdf(s[f"{side}_community"].T, [m.concentration] * m.communities).sum()
            total += stats.norm.logpdf(s[f"{side}_propensity"], m.propensity_mean, m.propensity_sd).sum()
        total += stats.norm.logpdf(s["community_strength"], m.strength_mean, m.strength_sd).sum()
    return total


def exposure(m, s):
    if m.name == "zipf":
        return s["user_exposure"][:, None] if m.exposure == "user" else s[m.plug_in.site]
    logits = np.add.outer(s["user_propensity"], s["item_propensity"])
    return sum(
        np.outer(s["user_community"][:, k], s["item_community"][:, j])
        * expit(logits + (k == j) * s["community_strength"][k])
        for k in range(m.communities)
        for j in range(m.communities)
    )


def zero_inflated(values, exposure, rate):
    return np.log(exposure * stats.poisson.pmf(values, rate) + (1 - exposure) * (values == 0))


def size_up_to(m, s, size):
    """The hurdle model's distribution function of a present pair's size."""
    scale, total, below = np.outer(s["user_size"], s["item_size"]), 0, 0
    for level, edge in enumerate(m.edges):
        if level + 1 < len(m.edges):
            within = stats.randint.cdf(size, edge, m.edges[level + 1])
        else:
            within = stats.pareto.cdf(size + 1, m.tail_index, scale=edge)
        up_to = np.exp(-scale * s["hazard"][level:].sum())
        total, below = total + (up_to - below) * within, up_to
    return total


def cell_log_likelihoods(m, s, counts):
    """Shape (n_users, n_items)."""
    values = counts.matrix.toarray()
    if m.name == "zip":
        return zero_inflated(values, 1 - s["gate"], s["rate"])
    if m.name == "nnm":
        chances = np.einsum("ud,idz,uiz->ui", s["user_taste"], s["item_taste"], values[..., None] == m.answers)
        return np.log(np.where(values > 0, chances, 1))
    taste = s["user_taste"] @ s["item_taste"].T
    if m.name == "nbf":
        return stats.nbinom.logpmf(values, taste, 1 - s["user_dispersion"][:, None])
    if m.name == "hurdle":
        size = size_up_to(m, s, values) - size_up_to(m, s, values - 1)
        return np.log(np.where(values > 0, (1 - np.exp(-taste)) * size, np.exp(-taste)))
    if m.name == "gr-zipf":
        present = values > 0
        rate = np.outer(s["user_weight"], s["item_weight"]) * taste + s["user_community"] @ s["item_community"].T
        link = stats.poisson(rate) if m.link == "poisson" else stats.bernoulli(1 - np.exp(-rate))
        return link.logpmf(present) + np.where(present, stats.poisson.logpmf(values - 1, taste), 0)
    if m.name in ("zipf", "amp-zipf"):
        return zero_inflated(values, exposure(m, s), taste)
    if m.name == "regional":
        region = (counts.item_attributes["region"] == "York").to_numpy(int)
        home = np.where(values.any(axis=1), ((values > 0) @ np.eye(2)[region]).argmax(axis=1), -1)
        pull = np.where(home[:, None] == region, *s["item_pull"].T)
        taste = taste * s["user_exposure"][:, region] * s["item_popularity"] * pull
    if m.name == "nmf" and m.loss == "l2":
        return stats.norm.logpdf(values, taste)
    return stats.poisson.logpmf(values, taste)


def log_joint(model, sites, counts):
    return log_prior(model, sites) + cell_log_likelihoods(model, sites, counts)[~counts.unknown.toarray()].sum()


def entropy(factor):
    first, *rest = factor.parameters.values()
    if type(factor).__name__ == "Dirichlet":
        return sum(stats.dirichlet.entropy(row) for row in first.reshape(-1, first.shape[-1]))
    if type(factor).__name__ == "Gamma":
        return stats.gamma.entropy(first, scale=1 / rest[0]).sum()
    return {"Beta": stats.beta, "Normal": stats.norm}[type(factor).__name__].entropy(first, *rest).sum()
