"""The one type in which every detector answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rankscope._base import names
from rankscope._base.records import Attributes

Severity = Literal["error", "warning", "info"]
FaultCategory = Literal["code", "resource", "hardware", "network", "unknown"]

_SHOWN = "kind attempt at severity category ranks hosts certain summary advice evidence"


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

    # Filled in for the detector.
    detector: str = ""
    attempt: int = 0
    at: float = 0.0
    hosts: Sequence[str] = ()
    ended_at: float | None = None
    """Set once the trouble has passed."""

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

    def shown(self) -> dict[str, Any]:
        """As in `report --json` and the webhook. What has passed is only information."""
        fields = {name: getattr(self, name) for name in _SHOWN.split()}
        passed = {} if self.ended_at is None else {"severity": "info"}
        return fields | {"ended_at": self.ended_at} | passed

    def attributes(self) -> Attributes:
        own = {name: value for name, value in vars(self).items() if value is not None}
        attempt = {names.ATTEMPT: own.pop("attempt")}
        return attempt | {names.FINDING_PREFIX + name: value for name, value in own.items()}

    @staticmethod
    def from_attributes(found: Attributes) -> "Finding":
        keys = {name: names.FINDING_PREFIX + name for name in Finding.__dataclass_fields__}
        own = {name: found[key] for name, key in keys.items() if key in found}
        return Finding(**own, attempt=found[names.ATTEMPT])
