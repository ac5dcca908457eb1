"""A comparison's table in plain words."""

import math

import pandas as pd

from zipfact.inference.posterior.mixing import LARGEST_R_HAT

NO_VERDICT = "No verdict"
_MIN_CORRELATION = 0.9
_LARGEST_ERROR_IN_SDS = 0.5
_SPREAD_MARGIN = 0.1


def judge(table: pd.DataFrame, reference: str) -> tuple[dict[str, str], list[str]]:
    """A verdict on each method but the reference, and notes on what was not judged or should be doubted."""
    r_hat = table.loc[reference, "r_hat"]
    if _chains_disagree(table.loc[reference]):
        return {}, [f"{NO_VERDICT}: the chains of {reference} {_trouble(r_hat)}. Try more draws or fewer factors."]
    if math.isnan(table.loc[reference, "sd_ratio"]):
        return {}, [f"{NO_VERDICT}: {reference} is a point estimate. Put a method with a posterior last."]
    notes = [] if _is_mcmc(table.loc[reference]) else [f"The reference, {reference}, is itself an approximation."]
    verdicts = {}
    for method, row in table.iterrows():
        if row["divergences"] > 0:
            notes.append(
                f"{method} had {row['divergences']:.0f} divergent transitions; a higher target_accept may help."
            )
        if _chains_disagree(row):
            notes.append(f"{NO_VERDICT} on {method}: its own chains {_trouble(row['r_hat'])}.")
        elif method != reference:
            verdicts[method] = _verdict(method, row, reference)
    return verdicts, notes


def _is_mcmc(row: pd.Series) -> bool:
    return not math.isnan(row["divergences"])


def _chains_disagree(row: pd.Series) -> bool:
    return _is_mcmc(row) and not row["r_hat"] <= LARGEST_R_HAT


def _trouble(r_hat: float) -> str:
    return "are too short or stuck" if math.isnan(r_hat) else f"disagree (R-hat {r_hat:.3f}, above {LARGEST_R_HAT})"


def means_differ(row: pd.Series) -> bool:
    return bool(row["correlation"] < _MIN_CORRELATION or row["error_in_sds"] >= _LARGEST_ERROR_IN_SDS)


def spreads_agree(row: pd.Series) -> bool:
    return bool(abs(row["sd_ratio"] - 1) <= _SPREAD_MARGIN)


def _verdict(method: str, row: pd.Series, reference: str) -> str:
    excess = row["sd_ratio"] - 1
    if math.isnan(excess):
        spread = "it has no intervals"
    elif spreads_agree(row):
        spread = "its intervals are about as wide"
    else:
        spread = f"its intervals are {abs(excess):.0%} {'wider' if excess > 0 else 'narrower'}"
    return (
        f"The means of {method} {'differ from' if means_differ(row) else 'agree with'} those of {reference}; {spread}."
    )
