"""What a rank tells the others about itself."""

import socket
from dataclasses import dataclass, field


@dataclass
class Status:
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
    foreign: str | None = None
    """A torch.distributed function, called by other code, that it is waiting in."""
    collectives: int | None = None
    """Torch's count of the collectives it had started, not including `op`."""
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

    @property
    def who(self) -> str:
        return f"rank {self.rank} on {self.host}"

    @property
    def where(self) -> str:
        parts = [f"trial {self.trial}"] * (self.trial is not None) + [f"step {self.step}"] * (self.step is not None)
        return ", ".join([*parts, self.phase])
