"""Which sections a report has, and its HTML."""

import base64
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from importlib.resources import files
from typing import Any

import jinja2

import zipfact
from zipfact.comparisons.diagnostics import audit_sections, findings, sections
from zipfact.comparisons.diagnostics.auditing import QUESTIONS, Audit
from zipfact.comparisons.diagnostics.canvas import as_png
from zipfact.comparisons.diagnostics.comparing import Comparison
from zipfact.comparisons.diagnostics.importance import is_variational
from zipfact.comparisons.diagnostics.sections import Section
from zipfact.comparisons.diagnostics.subjects import is_of_table
from zipfact.counts.table import Counts
from zipfact.errors import InputError
from zipfact.inference.fit import Fit
from zipfact.models.core.base import FactorModel

_DPI = 200


@dataclass
class _Part:
    """Sections on one question, and why others are missing."""

    question: str
    sections: list[Section] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def attempt(self, title: str, make: Callable[..., Section], *arguments: Any) -> None:
        try:
            self.sections.append(make(*arguments))
        except InputError as reason:
            self.skipped[title] = str(reason)

    @property
    def findings(self) -> list[findings.Finding]:
        return [finding for section in self.sections for finding in section.findings]


def fit_of(subject: Fit | Comparison | Audit) -> Fit:
    if isinstance(subject, Comparison):
        return subject.fits[subject.reference]
    return subject.fit if isinstance(subject, Audit) else subject


def render(subject: Fit | Comparison | Audit, counts: Counts | None, seed: int) -> str:
    fit = fit_of(subject)
    name = fit.model.name if is_of_table(fit) else "a custom program"
    if isinstance(subject, Audit):
        title, headline = f"An audit of {name} by {fit.method}", audit_sections.headline(subject)
        parts = [_Part(QUESTIONS[one], [audit_sections.section(subject, one)]) for one in QUESTIONS]
        parts[0].sections += [sections.replication(fit, seed, subject.check)] if subject.check else []
    elif isinstance(subject, Fit):
        title = f"A fit of {name} by {fit.method}"
        method, model = _on_the_fit(fit, seed), _on_the_model({fit.method: fit}, counts, seed)
        headline, parts = findings.on_the_fit(fit, model.findings), [method, model]
    else:
        title = f"{len(subject.fits)} methods compared on {name}"
        if counts is None and subject.table["held_out_lpd"].notna().any():
            counts = subject.counts
        method, model = _on_the_methods(subject, counts, seed), _on_the_model(subject.fits, counts, seed)
        headline = [*findings.on_the_methods(subject), findings.on_the_model(model.findings)]
        parts = [method, model]

    return _template().render(
        title=title,
        facts=_facts(fit, subject),
        headline=headline,
        parts=[*parts, _on_the_estimates(fit)],
        settings={one.name: getattr(fit.model, one.name) for one in fields(fit.model) if one.repr and is_of_table(fit)},
        version=zipfact.__version__,
        seed=seed,
    )


def _on_the_fit(fit: Fit, seed: int) -> _Part:
    part = _Part("Did the method work?", [sections.convergence(fit)])
    if is_variational(fit):
        part.attempt("Pareto k", sections.closeness, fit, seed)
    if isinstance(fit.model, FactorModel) and fit.posterior.chains > 1:
        part.attempt("Matched factors", sections.matching, {fit.method: fit})
    return part


def _on_the_methods(comparison: Comparison, counts: Counts | None, seed: int) -> _Part:
    part, fits = _Part("Do the methods agree?", [sections.agreement(comparison)]), comparison.fits
    if counts is not None:
        part.attempt("Held-out score", sections.held_out, fits, counts, seed)
    if isinstance(fits[comparison.reference].model, FactorModel):
        part.attempt("Matched factors", sections.matching, fits)
    part.sections.append(sections.progress(fits))
    return part


def _on_the_model(fits: Mapping[str, Fit], counts: Counts | None, seed: int) -> _Part:
    """Judged by the last fit, which in a comparison is the reference."""
    part, fit = _Part("Does the model fit the data?"), list(fits.values())[-1]
    part.attempt("Predictive checks", sections.replication, fit, seed)
    if part.skipped:  # what cannot draw tables has no intervals either
        return part
    part.attempt("Predictive intervals", sections.intervals, fits, counts, seed)
    if counts is None:
        part.attempt("Leave-one-out", sections.leave_one_out, fit, seed)
    elif len(fits) == 1:
        part.attempt("Held-out score", sections.held_out, fits, counts, seed)
    return part


def _on_the_estimates(fit: Fit) -> _Part:
    part = _Part("What did it learn?")
    part.attempt("Estimates", sections.factors if isinstance(fit.model, FactorModel) else sections.regression, fit)
    return _Part(part.question, part.sections or [sections.estimates(fit)])


def _facts(fit: Fit, subject: Fit | Comparison | Audit) -> list[str]:
    facts: list[str] = []
    if is_of_table(fit):
        counts = getattr(subject, "counts", None) or fit.counts
        n_users, n_items = counts.shape
        core = "a dense core of " if getattr(subject, "core", None) else ""
        sizes = [f"{core}{n_users:,} users × {n_items:,} items", f"{counts.nonzeros:,} stored pairs"]
        facts = [f"{n_users:,} rows"] if n_items == 1 else [*sizes, counts.kind]
    return [*facts, f"fitted in {findings.number(fit.seconds)} s"] if subject is fit else facts


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["picture"] = lambda figure: base64.b64encode(as_png(figure, _DPI)).decode()
    environment.filters["anchor"] = lambda title: title.lower().replace(" ", "-")
    return environment.from_string(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
