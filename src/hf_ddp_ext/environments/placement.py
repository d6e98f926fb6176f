"""What a launcher tells a process."""

from collections.abc import Mapping
from dataclasses import dataclass

from hf_ddp_ext.errors import SetupError

Env = Mapping[str, str]


@dataclass(frozen=True)
class Placement:
    """One process's rank in its job, and where the job's master is."""

    launcher: str
    rank: int
    size: int
    local_rank: int | None = None
    local_size: int | None = None
    master_addr: str | None = None
    master_port: int | None = None
    interface: str | None = None
    job_id: str = ""
    """The same on all ranks and different between jobs. It picks the port when nobody named one."""
    quoted: str = ""
    """The variables that gave the rank and size, for error messages."""

    @property
    def is_on_one_host(self) -> bool:
        """Whether all ranks are known to be on this host. A master called localhost may have peers elsewhere."""
        return self.size in (1, self.local_size)


def number(env: Env, name: str) -> int | None:
    text = env.get(name, "").strip()
    if not text:
        return None
    try:
        return int(text)
    except ValueError:
        raise SetupError(f"{name}={text!r} is not a whole number. Correct it or unset it.") from None


def quote(env: Env, *names: str) -> str:
    return ", ".join(f"{name}={env[name]}" for name in names if env.get(name))


def from_variables(env: Env, launcher: str, rank: str, size: str, local_rank: str, local_size: str) -> Placement | None:
    """Read a launcher that names its four numbers in four variables."""
    own = number(env, rank)
    count = number(env, size)
    if own is None or count is None:
        return None
    local = number(env, local_rank)
    local_count = number(env, local_size)
    if local == -1:
        local = None
    quoted = quote(env, rank, size, local_rank, local_size)
    if not 0 <= own < count:
        raise SetupError(f"{quoted}: the rank must lie between 0 and {size} - 1.")
    if not 0 <= (local or 0) < (local_count or count) <= count:
        raise SetupError(f"{quoted}: the local rank must be below the local size, which cannot exceed {size}.")
    return Placement(launcher, own, count, local, local_count, quoted=quoted)
