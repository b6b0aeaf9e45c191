"""The probes that say why steps take as long as they do. All of them build on the phases."""

from rankscope._base.settings import is_enabled
from rankscope._probes.cpus import CpuProbe
from rankscope._probes.hotspots.probe import HotspotProbe
from rankscope._probes.hotspots.workers import LoaderWorkers
from rankscope._probes.loading import LoadingProbe
from rankscope._probes.probe import Probe
from rankscope._probes.throughput.probe import ThroughputProbe
from rankscope._probes.timing.probe import PhaseProbe
from rankscope._probes.timing.steps import StepProbe


def probes(phases: PhaseProbe) -> list[Probe]:
    if not (is_enabled(PhaseProbe.name) and is_enabled(StepProbe.name)):
        return []
    found: list[Probe] = [phases.iterations, phases.compilations]
    if is_enabled(HotspotProbe.name) or is_enabled(LoadingProbe.name):
        workers = LoaderWorkers()
        if is_enabled(HotspotProbe.name):
            found.append(HotspotProbe(phases, workers))
        if is_enabled(LoadingProbe.name):
            found.append(LoadingProbe(workers, phases.steps_done))
    if is_enabled(ThroughputProbe.name):
        found.append(ThroughputProbe(phases))
    if is_enabled(CpuProbe.name):
        found.append(CpuProbe(phases.iterations))
    return found
