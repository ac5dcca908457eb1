"""`Check`: what every checker returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Outcome = Literal["passed", "failed", "inconclusive"]


class Finding(NamedTuple):
    name: str  # a site, or one of the other things that are checked, such as "elbo"
    outcome: Outcome
    detail: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check:
    """What a checker found. Printing it shows the evidence. It is true only if it has `passed`.

    Attributes:
        subject: what was checked.
        findings: a (name, outcome, detail) for each site, and for each other property that was checked.
        notes: whatever else the reader should know, such as what was left out.
    """

    subject: str
    findings: Sequence[Finding]
    notes: Sequence[str] = ()

    @property
    def passed(self) -> bool:
        """Nothing failed and nothing was inconclusive."""
        return all(finding.outcome == "passed" for finding in self.findings)

    @property
    def failed(self) -> list[str]:
        """The names of the findings that failed."""
        return self._names("failed")

    @property
    def inconclusive(self) -> list[str]:
        """The names of those that could be neither passed nor failed."""
        return [name for name in self._names("inconclusive") if name not in self.failed]

    def _names(self, outcome: Outcome) -> list[str]:
        return list(dict.fromkeys(finding.name for finding in self.findings if finding.outcome == outcome))

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON."""
        return {
            "subject": self.subject,
            "passed": self.passed,
            "failed": self.failed,
            "inconclusive": self.inconclusive,
            "findings": [finding._asdict() for finding in self.findings],
            "notes": list(self.notes),
        }

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        width = max(len(finding.name) for finding in self.findings)
        lines = [
            f"  {outcome.upper() if outcome == 'failed' else outcome:<12}  {name:<{width}}  {detail}"
            for name, outcome, detail in self.findings
        ]
        groups = {"failed at": self.failed, "inconclusive at": self.inconclusive}
        verdict = "; ".join(f"{words} {', '.join(names)}" for words, names in groups.items() if names) or "passed"
        return "\n".join([f"{self.subject}: {verdict}", *lines, *self.notes])


def worst(findings: Sequence[Finding]) -> Finding:
    """Of several trials of one thing, the first with the worst outcome."""
    return min(findings, key=lambda finding: ("failed", "inconclusive", "passed").index(finding.outcome))


def entry_name(parameter: str, index: Sequence[object]) -> str:
    return f"{parameter}[{', '.join(map(str, index))}]" if len(index) else parameter
