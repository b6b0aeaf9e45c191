"""The hosts that are blamed again and again, across jobs."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from rankscope._model.finding import Finding
from rankscope._report.report import Report


@dataclass
class BlamedHost:
    host: str
    blamed: int = 0
    """In how many jobs. Each allocation of a job that was requeued counts as one."""
    ran: int = 0
    kinds: Counter[str] = field(default_factory=Counter)


def _points_to_host(finding: Finding, hosts: int) -> bool:
    """A bug, a bad sample or a full memory would have struck on any other host too."""
    if finding.was_replaced or not finding.hosts:
        return False
    if finding.category in ("hardware", "network") or finding.kind == "node_lost":
        return finding.certain or len(finding.hosts) == 1
    is_of_one_host = hosts > 1 and len(finding.hosts) == 1 and finding.certain
    if finding.kind == "straggler":
        return is_of_one_host and finding.category != "code"
    return is_of_one_host and finding.category == "unknown" and finding.severity == "error"


def repeatedly_blamed(reports: Iterable[Report]) -> list[BlamedHost]:
    """Those blamed in two jobs or more, the most often first."""
    found: dict[str, BlamedHost] = {}
    for report in (world for each in reports for world in (each, *each.worlds)):
        for launch in report.launches:
            blames = {
                (each.hosts[0], each.kind)
                for each in report.findings
                if each.attempt in launch.attempts and _points_to_host(each, len(launch.hosts))
            }
            for host in {*launch.hosts, *(host for host, _ in blames)}:
                kinds = [kind for blamed, kind in blames if blamed == host]
                record = found.setdefault(host, BlamedHost(host))
                record.ran += 1
                record.blamed += bool(kinds)
                record.kinds.update(kinds)
    return sorted((each for each in found.values() if each.blamed > 1), key=lambda h: -h.blamed)
