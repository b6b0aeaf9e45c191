"""The one type in which every detector answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rankscope._base import names
from rankscope._base.records import Attributes

Severity = Literal["error", "warning", "info"]
FaultCategory = Literal["code", "resource", "hardware", "network", "unknown"]

_SHOWN = (
    "kind attempt at severity category ranks hosts certain summary advice evidence "
    "began_at noticed_at ended_at step last_step cost_s"
)


@dataclass(frozen=True)
class Finding:
    kind: str
    severity: Severity
    summary: str
    """What happened, for someone just woken."""
    advice: str
    category: FaultCategory = "unknown"
    ranks: Sequence[int] = ()
    """The ranks to blame, the likeliest first. Empty if that is not known."""
    certain: bool = False
    evidence: dict[str, Any] = field(default_factory=dict)
    key: str = ""
    """Tells apart one detector's findings. While the key comes back, it is the same finding."""

    began_at: float = 0.0
    """If the detector does not set it, `verdict.py` does."""
    ended_at: float | None = None
    """None while the trouble lasts, and if it lasted until the attempt's end."""
    step: int | None = None
    """The first step that it affected, counted from 0."""
    last_step: int | None = None
    """The last one, once it has ended."""
    cost_s: float | None = None
    """The time that the job has lost to it."""

    # Filled in for the detector.
    detector: str = ""
    attempt: int = 0
    noticed_at: float = 0.0
    hosts: Sequence[str] = ()
    has_passed: bool = False
    """Its detector no longer reports it. One that has ended, like a NaN, may still be reported."""

    @property
    def at(self) -> float:
        """`noticed_at`, under its other documented name."""
        return self.noticed_at

    @property
    def identity(self) -> tuple[str, str]:
        return self.detector, self.key

    @property
    def is_stall(self) -> bool:
        """Whether it says that the job, though alive, has stopped for good."""
        return self.severity == "error" and "idle_s" in self.evidence

    @property
    def headline(self) -> str:
        label = (
            f"attempt {self.attempt}" if self.severity == "error" else self.kind.replace("_", " ")
        )
        return f"{label}: {self.summary}"

    def lasting_until(self, moment: float) -> "Finding":
        """A stall costs the job all the time that it lasts."""
        return replace(self, cost_s=max(moment - self.began_at, 0.0)) if self.is_stall else self

    def passed(self, moment: float) -> "Finding":
        """It ended at `moment`, unless its detector has seen it end earlier."""
        ended_at = self.ended_at or moment
        return replace(self.lasting_until(ended_at), ended_at=ended_at, has_passed=True)

    def shown(self) -> dict[str, Any]:
        """As in `report --json` and the webhook. What has passed is only information."""
        fields = {name: getattr(self, name) for name in _SHOWN.split()}
        return fields | {"severity": "info"} if self.has_passed else fields

    def attributes(self) -> Attributes:
        own = {name: value for name, value in vars(self).items() if value is not None}
        own["at"] = self.at
        del own["has_passed"]  # The event's name says so.
        attempt = {names.ATTEMPT: own.pop("attempt")}
        return attempt | {names.FINDING_PREFIX + name: value for name, value in own.items()}

    @staticmethod
    def from_attributes(found: Attributes) -> "Finding":
        keys = {name: names.FINDING_PREFIX + name for name in Finding.__dataclass_fields__}
        own = {name: found[key] for name, key in keys.items() if key in found}
        if "began_at" not in own:
            own |= lifted(found[f"{names.FINDING_PREFIX}at"], own.get("evidence", {}))
        return Finding(**own, attempt=found[names.ATTEMPT])


def lifted(at: float, evidence: dict[str, Any]) -> dict[str, Any]:
    """The fields that an older journal holds only in a finding's evidence."""
    return {
        "began_at": evidence.get("since") or at - (idle_s(evidence) or 0.0),
        "noticed_at": at,
        "step": evidence.get("step"),
        "cost_s": evidence.get("cost_s"),
    }


def idle_s(evidence: dict[str, Any]) -> float | None:
    """For a hang or a long pause: how long the job had stood still when it was noticed."""
    return evidence.get("idle_s", evidence.get("pause_s"))
