"""The code, versions and settings with which a rank runs."""

from rankscope._model.finding import Details, RankRow
from rankscope._model.parts import Part
from rankscope._model.parts.replicas import PeerGroup


class Environment(Part):
    """It does not change, so it is sent only for a while after it has been read."""

    name = "environment"

    is_training: bool
    """It is read as the process group forms, and again at the first backward pass."""
    script: str
    versions: dict[str, str]
    variables: dict[str, str]
    """NCCL's."""
    arguments: dict[str, str]
    """By option, or by position."""
    files: dict[str, str] = {}
    """A hash of each of the job's own Python files."""
    optimizer: dict[str, str] = {}
    group: PeerGroup | None = None
    """The rank's data-parallel peers, if they are known."""
    places: list[int] = []
    """Its rank, local rank and node rank, by which an argument may rightly differ."""
    age_s: int = 0


class SettingRow(RankRow):
    setting: str
    value: str
    hosts: str


class Mismatch(Details):
    differences: list[SettingRow]
