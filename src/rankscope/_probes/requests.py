"""The probes of memory and of torch's profiler, and the supervisor's requests to them."""

from rankscope._base.errors import Guard
from rankscope._base.settings import is_enabled
from rankscope._model.messages import CensusRequest, ProfileRequest
from rankscope._probes.errors import ErrorsProbe
from rankscope._probes.memory.device import DeviceMemoryProbe
from rankscope._probes.memory.edges import Edges
from rankscope._probes.memory.inputs import InputsProbe
from rankscope._probes.memory.probe import CensusProbe
from rankscope._probes.memory.resident import ResidentProbe
from rankscope._probes.probe import Probe
from rankscope._probes.profiler import ProfilerProbe
from rankscope._probes.timing.probe import PhaseProbe
from rankscope._probes.timing.steps import StepProbe


class Requests:
    def __init__(self, steps: StepProbe, phases: PhaseProbe, errors: ErrorsProbe) -> None:
        edges = Edges(phases)
        self._census = CensusProbe(edges) if is_enabled(CensusProbe.name) else None
        self._profiler = ProfilerProbe(steps, phases) if is_enabled(ProfilerProbe.name) else None
        self.probes: list[Probe] = [each for each in (self._census, self._profiler) if each]
        if self._census:
            self.probes.append(ResidentProbe(edges))
        if is_enabled(DeviceMemoryProbe.name):
            self.probes.append(DeviceMemoryProbe(edges))
        if is_enabled(InputsProbe.name):
            self.probes.append(inputs := InputsProbe(steps, phases.iterations))
            errors.on_error = inputs.note_error

    def serve(self, request: CensusRequest | ProfileRequest) -> None:
        with Guard("taking a request of the supervisor's"):
            if isinstance(request, CensusRequest) and self._census:
                self._census.request(request)
            elif isinstance(request, ProfileRequest) and self._profiler:
                self._profiler.request(request)
