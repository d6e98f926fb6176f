"""What a rank tells the others about itself."""

import socket
from dataclasses import dataclass, field


@dataclass
class Status:
    """A rank's heartbeat: where it is, what it waits for, and how long it has made no progress."""

    rank: int
    host: str = field(default_factory=socket.gethostname)
    pid: int = 0

    call: str | None = None
    """The Trainer method that the rank is in, such as "train()". None between calls."""
    trial: int | None = None
    step: int | None = None
    phase: str = "start-up"

    group: str = ""
    ops: int = 0
    """How many of our collective operations it has begun in `group`."""
    op: str | None = None
    """The one it is waiting in."""
    collective: str | None = None
    """What kind of collective `op` is, such as "a barrier". It is None for a wait that is no collective."""
    foreign: str | None = None
    """A torch.distributed function, called by other code, that it is waiting in."""
    last_op: int = 0
    """The number of the last of them that it completed."""
    collectives: int = 0
    """How many collectives it has started on torch's groups since then, not including those of `op`."""
    quiet: float = 0.0
    """Seconds since its last progress."""
    left: bool = False
    """It is exiting without an uncaught exception."""

    memory: int = 0
    host_memory_free: int = 0
    stack: list[str] = field(default_factory=list)
    beat: int = 0

    # Added by the reader.
    silent: float = 0.0
    """Seconds since its last heartbeat."""
    process: str | None = None
    """"alive", "stopped" or "gone", for a rank on the reader's machine."""
    crash: str | None = None
    """How it died, if it left a stack: "Aborted" or "Segmentation fault", for example."""
    crashed_in: str | None = None
    """The library function that the user's code had called then."""
    was_oom_killed: bool = False
    """It is gone, and the kernel has killed some process for lack of memory since the job began."""

    @property
    def who(self) -> str:
        return f"rank {self.rank} on {self.host}"

    @property
    def where(self) -> str:
        numbers = {"trial": self.trial, "step": self.step}
        parts = [f"{name} {number}" for name, number in numbers.items() if number is not None]
        return ", ".join([*parts, self.phase])
