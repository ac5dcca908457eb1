"""`Evaluation`: what `evaluate` returns, and how it is printed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from zipfact.comparisons.plain import plain_rows
from zipfact.errors import InputError, require_choice
from zipfact.inference.fit import Fit


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Evaluation:
    """What `evaluate` returns. Printing it shows the table, the differences from the best baseline, and the notes.

    Attributes:
        table: one row for each model and baseline. docs/evaluating.md explains the columns.
        split, n: the kind of hold-out, and the length of the lists.
        reference: the baseline with the highest NDCG; None for the split "ratings".
        per_user: for each row of the table, the measures of every list, indexed by its user.
        cold_start: for the time split, the measures of the users with no past, whom the table leaves out; or None.
        settings: what was chosen on validation data, for the rows that had a choice.
        validation: the score there of every setting that was tried.
        fits: each model's fit, made without the held-out pairs.
    """

    table: pd.DataFrame
    split: str
    n: int
    reference: str | None = None
    per_user: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    cold_start: pd.DataFrame | None = None
    settings: Mapping[str, Mapping[str, Any]]
    validation: Mapping[str, pd.DataFrame]
    fits: Mapping[str, Fit] = field(default_factory=dict)
    notes: Sequence[str]

    def differences(self, reference: str | None = None) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The mean over the users of each row's measures minus those of `reference`, and its standard error."""
        if self.reference is None:
            raise InputError("The split 'ratings' has no lists to pair. Its table holds the standard errors.")
        reference = self.reference if reference is None else reference
        require_choice("reference", reference, self.per_user)
        others = {name: measures for name, measures in self.per_user.items() if name != reference}
        base = self.per_user[reference].reset_index(drop=True)
        paired = {name: (measures.reset_index(drop=True) - base)[base.columns] for name, measures in others.items()}
        with np.errstate(invalid="ignore"):  # a likelihood may be −∞
            means = {name: difference.mean() for name, difference in paired.items()}
            errors = {name: difference.sem() for name, difference in paired.items()}
        return pd.DataFrame(means).T.rename_axis("model"), pd.DataFrame(errors).T.rename_axis("model")

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, with None for a figure that does not apply or is not finite."""
        models = plain_rows(self.table)
        more = {"cold_start": self.cold_start}
        if self.reference is not None:
            more |= zip(("differences", "standard_errors"), self.differences(), strict=True)
        for key, frame in more.items():
            for name, row in plain_rows(frame).items() if frame is not None else ():
                models[name][key] = row
        for name, chosen in self.settings.items():
            models[name] |= {"settings": dict(chosen), "validation": list(plain_rows(self.validation[name]).values())}
        users = len(self.per_user[self.reference].index.unique()) if self.reference is not None else None
        about = {"split": self.split, "n": self.n, "users": users, "reference": self.reference}
        return {**about, "models": models, "notes": list(self.notes)}

    def __repr__(self) -> str:
        formats = {name: ("{:.1f}" if name == "seconds" else "{:.4f}").format for name in self.table}
        parts = [self.table.rename_axis(None).to_string(formatters=formats, na_rep="-")]
        if self.reference is not None and len(self.table) > 1:
            means, errors = self.differences()
            margins = errors.map(" ± {:.4f}".format).where(errors.notna(), "")
            cells = (means.map("{:+.4f}".format) + margins).where(means.notna(), "-")
            heading = f"Difference from {self.reference}, the best baseline, ± its standard error over the users"
            parts.append(f"{heading}\n{cells.rename_axis(None).to_string()}")
        if self.cold_start is not None:
            parts.append(f"Users with no past\n{self.cold_start.rename_axis(None).to_string(formatters=formats)}")
        chosen = [
            f"Chosen for {name} on validation data: {', '.join(f'{key} {value}' for key, value in settings.items())}."
            for name, settings in self.settings.items()
        ]
        return "\n\n".join([*parts, "\n".join([*self.notes, *chosen])])
