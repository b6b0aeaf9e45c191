"""The backward passes of a worker, for probes that need to see only some of them."""

from rankscope._probes.timing.tracker import Listeners


class Passes:
    def __init__(self) -> None:
        self.count = 0
        self.before = Listeners()
        """They get the roots of a pass that is about to begin."""
