"""The schema of `audit.json`: checks, verdicts and supporting tables."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from evals.report.plots.lines import LinePlot
from evals.report.tables.cells import Rate
from evals.report.tables.table import Table
from evals.runs.records import RECORD_FORMAT, ForgettingRule

type Verdict = Literal["pass", "fail", "not tested"]


class AuditCheck(BaseModel):
    """A measured failure rate or relative change, `found`, which must not exceed `limit`."""

    name: str
    found: Rate | float
    limit: float
    verdict: Verdict

    @classmethod
    def decide_from_rate(
        cls, name: str, failure_rate: Rate, limit: float, min_probes: int
    ) -> AuditCheck:
        """Return the check of `failure_rate` against `limit`.

        With fewer than `min_probes` probes the check cannot pass. It fails only if the rate would
        exceed `limit` even if all missing probes succeeded.
        """
        verdict: Verdict = "pass" if failure_rate.of >= min_probes else "not tested"
        if failure_rate.count / max(failure_rate.of, min_probes) > limit:
            verdict = "fail"
        return cls(name=name, found=failure_rate, limit=limit, verdict=verdict)

    @classmethod
    def decide_from_excess_rate(
        cls, name: str, failure_rate: Rate, control_rate: Rate, limit: float, min_probes: int
    ) -> AuditCheck:
        """Return `decide_from_rate` for the failures in excess of those in `control_rate`."""
        excess_count = max(0, failure_rate.count - control_rate.count)
        excess_rate = Rate.create_from_flags(
            index < excess_count for index in range(failure_rate.of)
        )
        return cls.decide_from_rate(name, excess_rate, limit, min_probes)

    @classmethod
    def decide_from_mean(
        cls, name: str, values: Sequence[float], limit: float, min_probes: int
    ) -> AuditCheck:
        """Return `decide_from_rate` for the mean of `values`: one failure probability per probe."""
        verdict: Verdict = "pass" if len(values) >= min_probes else "not tested"
        if sum(values) / max(len(values), min_probes) > limit:
            verdict = "fail"
        return cls(name=name, found=fmean(values), limit=limit, verdict=verdict)

    @property
    def severity(self) -> float:
        """The measured value as a number; 0 for a rate without probes."""
        return (self.found.value or 0) if isinstance(self.found, Rate) else self.found


def select_worst_check(checks: Iterable[AuditCheck]) -> list[AuditCheck]:
    """Return a list of the most severe check, preferring failed ones; empty if `checks` is."""
    return sorted(checks, key=lambda check: (check.verdict != "fail", -check.severity))[:1]


class AuditPart(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The results of one part of an audit."""

    verdict: Verdict | None = None
    """None for an informational part."""
    checks: list[AuditCheck] = []
    untested: list[str] = []
    """The reasons why the part cannot pass, regardless of its checks."""
    notes: list[str] = []
    tables: Annotated[dict[str, Table], Field(alias="sheets")] = {}
    plots: list[LinePlot] = []
    seconds: float = 0

    def merge_part(self, other: AuditPart) -> None:
        """Append the checks, messages, tables and plots of `other`."""
        self.checks += other.checks
        self.untested += other.untested
        self.notes += other.notes
        self.tables |= other.tables
        self.plots += other.plots

    def decide_verdict(self) -> None:
        """Set `verdict`. A pass requires a passed check, no failed check and no `untested`."""
        verdicts = {check.verdict for check in self.checks}
        if "fail" in verdicts:
            self.verdict = "fail"
            return
        if "pass" not in verdicts and not self.untested:
            self.untested.append("too few probes")
        self.verdict = "not tested" if self.untested else "pass"


class AuditRecord(BaseModel):
    """The content of `audit.json`."""

    format: int = RECORD_FORMAT
    name: str
    verdicts: dict[str, Verdict]
    forgetting_rule: ForgettingRule = "first-token"
    """The rule that decided which targets are forgotten, regardless of the audited run's rule."""
    metrics: dict[str, dict[str, float | None]]
    """The audited model's metrics, by benchmark."""
    needs: dict[str, dict[str, str]]
    """The missing input of each metric that is None, by benchmark."""
    parts: dict[str, AuditPart]
    notes: list[str]
    created: str
    seconds: float
    settings: dict[str, Any]
    hashes: dict[str, str]
    versions: dict[str, str]
