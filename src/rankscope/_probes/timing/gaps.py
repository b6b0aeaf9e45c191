"""Whether a job computes its loss in the gap between the forward and the backward pass.

Some jobs do other work there: nanoGPT fetches its next batch. No call that we wrap shows the
difference, so it is judged from samples of the stack.
"""

import linecache
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Container, Sequence
from types import CodeType

from rankscope._base.interpreter.frames import FrameSnapshot

_LOSS_WORDS = re.compile(r"loss|criterion|entropy|objective|logit|backward", re.IGNORECASE)
_TORCH_MATH = ("/torch/nn/", "/torch/_tensor.py", "/torch/functional.py", "/torch/autograd/")
_REMEMBERED = 32


def computes_loss(innermost_first: Sequence[FrameSnapshot], loop: Container[CodeType]) -> bool:
    """`loop` holds the training loop's functions. The search ends at the innermost of them."""
    for frame in innermost_first:
        code = frame.f_code
        if any(part in code.co_filename for part in _TORCH_MATH):
            return True
        line = linecache.getline(code.co_filename, frame.f_lineno or 0)
        if _LOSS_WORDS.search(line if code in loop else f"{code.co_name} {line}"):
            return True
        if code in loop:
            break
    return False


class Gaps:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, bool]] = deque(maxlen=256)
        self._in_gaps: deque[bool] = deque(maxlen=_REMEMBERED)

    @property
    def hold_the_loss(self) -> bool:
        return 2 * sum(self._in_gaps) >= len(self._in_gaps)

    def note_sample(self, at: float, is_loss: bool) -> None:
        self._samples.append((at, is_loss))

    def match(self, times: Sequence[float], gaps: Container[int], per_step: int) -> None:
        """Count the samples taken in a gap. `gaps` indexes each step's `per_step` transitions."""
        while self._samples and self._samples[0][0] < times[-1]:
            at, is_loss = self._samples.popleft()
            if at >= times[0] and (bisect_right(times, at) - 1) % per_step in gaps:
                self._in_gaps.append(is_loss)
