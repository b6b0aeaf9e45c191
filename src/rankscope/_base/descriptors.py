"""File descriptors that several threads use."""

import os
from collections.abc import Callable


class SharedFile:
    """Closed when the last reference goes, so no thread can use a recycled descriptor."""

    descriptor = -1

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)
