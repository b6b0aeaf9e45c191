"""What a rank has passed to `init_process_group`."""

from rankscope._model.parts import Part


class Membership(Part):
    """From a log, all that is known is that the rank failed inside that call."""

    name = "membership"

    rank: int | None = None
    world_size: int | None = None
    address: str = ""
    """Where the ranks meet. Those of one group have the same."""
    at_launchers_store: bool = False
    """They meet at torchrun's own store, which only the ranks that it launched know of."""
    has_joined: bool = False
