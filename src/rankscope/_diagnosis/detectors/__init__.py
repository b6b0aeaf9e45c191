"""One file for each detector: a function from evidence to findings, which fetches nothing."""

from collections.abc import Callable, Iterable

from rankscope._diagnosis.detectors import (
    blind_spot,
    cpu_contention,
    crash,
    deadlock,
    duplicate_data,
    early_exit,
    environment,
    gpu_error,
    hang,
    long_pause,
    loss_spike,
    memory_growth,
    mismatch,
    node_lost,
    nonfinite,
    peer_lost,
    recompilation,
    repeated_order,
    replicas,
    setup,
    slow_input,
    slowdown,
    stopped,
    straggler,
    swallowed_error,
    transfer_mismatch,
)
from rankscope._model.evidence import Evidence
from rankscope._model.finding import Finding

Detector = Callable[[Evidence], Iterable[Finding]]

# Each of these may say why the attempt stalled or failed. Only the first that does so is used.
CAUSES: list[Detector] = [
    setup.detect,
    transfer_mismatch.detect,
    mismatch.detect,
    deadlock.detect,
    hang.detect,
    crash.detect,
    node_lost.detect,
    early_exit.detect,
    peer_lost.detect,
    stopped.detect,
    swallowed_error.detect,
    long_pause.detect,
]
# The findings of all of these are used.
OTHERS: list[Detector] = [
    gpu_error.detect,
    nonfinite.detect,
    replicas.detect,
    duplicate_data.detect,
    repeated_order.detect,
    environment.detect,
    loss_spike.detect,
    memory_growth.detect,
    recompilation.detect,
    cpu_contention.detect,
    straggler.detect,
    slow_input.detect,
    slowdown.detect,
    blind_spot.detect,
]
