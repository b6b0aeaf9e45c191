"""`rankscope run`: the real torchrun, in this process, with its agent observed."""

import gc
import sys
from importlib.util import find_spec

from rankscope._base.errors import Guard


def main(arguments: list[str]) -> int:
    if find_spec("torch") is None:
        print(
            "rankscope run: this starts torchrun, and torch is not installed for "
            f"{sys.executable}. Install it with: pip install torch",
            file=sys.stderr,
        )
        return 2
    # Imports make no garbage, yet garbage collection takes a fifth of the time of `import torch`.
    gc.disable()
    from torch.distributed import run as torchrun

    with Guard("observing torchrun"):
        from rankscope._launchers.torchrun.launcher import observe_all_agents

        observe_all_agents()
    gc.freeze()
    gc.enable()
    sys.argv = ["torchrun", *arguments]
    torchrun.main()
    return 0
