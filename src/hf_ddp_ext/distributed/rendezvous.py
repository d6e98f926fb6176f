"""Finding the others before any process group exists, so that a bad set-up ends in a message and not a hang.

The same steps serve ranks (the training arguments) and nodes (`hf-ddp launch` and `hf-ddp doctor`).
"""

import os
import socket
import sys
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from hf_ddp_ext.distributed import store as stores
from hf_ddp_ext.distributed.store import ForeignValue, Store, pauses, within
from hf_ddp_ext.environments import network
from hf_ddp_ext.errors import JoinError
from hf_ddp_ext.log import logger, name_ranks

DEFAULT_TIMEOUT_S = 900.0
TIMEOUT_VARIABLE = "HF_DDP_JOIN_TIMEOUT"
_FIRST_NOTE_S = 10.0
_NOTE_EVERY_S = 30.0
_PROBE_S = 10.0
_LINGER_S = 3.0
_OWNER_S = 3.0


@dataclass
class Membership:
    """The result of a rendezvous: the job's store, and what each member said about itself."""

    store: Store
    members: list[dict[str, Any]]
    interface: str | None
    """The one that reaches the others."""

    @property
    def several_hosts(self) -> bool:
        return len({member["stack"] for member in self.members}) > 1

    def export_interface(self) -> None:
        if self.interface:
            os.environ["GLOO_SOCKET_IFNAME"] = self.interface
            if self.several_hosts and not network.nccl_has_an_interface():
                os.environ["NCCL_SOCKET_IFNAME"] = f"={self.interface}"


@dataclass
class Rendezvous:
    """One member's part in finding the others through a TCP store, and checking that they can work together."""

    noun: str
    """What is joining: "rank" or "node"."""
    index: int
    size: int
    host: str
    port: int
    serves: bool
    timeout: float
    prefix: str
    interface: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)
    """Passed on to all the others."""
    store_is_reused: bool = False
    """It may hold the keys of an earlier attempt, as torchrun's does after a restart."""
    on_one_host: bool = False
    """All members are known to be on this host, so that the store and gloo need to listen on loopback only."""

    def run(self) -> Membership:
        """Returns once all have come and every host reaches every other. Raises JoinError on all that came."""
        self._began = time.monotonic()
        self._next_note = _FIRST_NOTE_S
        chosen = network.address_of(self.interface.split(",")[0]) if self.interface else None
        raw = self._reach_master()
        try:
            if self.store_is_reused:
                self.prefix += f"{self._agree_on_attempt(Store(raw, self.prefix))}/"
            self._keys = Store(raw, self.prefix).under("join")
            members = self._register()
            address = chosen or self._own_address(members)
            joined = Membership(Store(raw, self.prefix), members, self.interface or network.interface_with(address))
            if joined.several_hosts:
                self._test_pairs(members, address)
            # The server may end with this process, so it waits until everyone has read everything.
            if self._keys.add("done") < self.size and self.serves:
                self._until(lambda: self._keys.add("done", 0) >= self.size, lambda: "the others to finish joining")
        except ForeignValue as error:
            self._fail(f"{error} {error.remedy}")
        except torch.distributed.DistError as error:
            raise JoinError(
                f"The master at {self.host}:{self.port} went away during start-up. Its own output has the cause."
            ) from error
        return joined

    def _agree_on_attempt(self, keys: Store) -> int:
        """Index 0 begins a new one. torchrun's own count will not do: nodes that restart for other reasons differ."""
        if self.index == 0:
            return keys.add("attempts")
        attempt = 0

        def is_new() -> bool:
            nonlocal attempt
            attempt = keys.add("attempts", 0)
            return attempt > 0 and not any(
                keys.peek(f"{attempt}/join/{key}") for key in ("error", "member/complete", f"member/{self.index}")
            )

        self._until(is_new, lambda: f"missing {self.noun} 0. Check that it has started and has not crashed")
        return attempt

    def _reach_master(self) -> torch.distributed.Store:
        taken = False
        self._server = None
        if self.serves:
            try:
                self._server = stores.serve(self.port, not self.on_one_host)
            except (OSError, RuntimeError):
                taken = True
            else:
                Store(self._server, self.prefix).claim("join/served", True)
        why: str | None = None

        def reachable() -> bool:
            nonlocal why
            why = network.why_unreachable(self.host, self.port, 2)
            if why and not taken:
                time.sleep(0.2)
            return why is None or taken

        self._keys = Store(stores.MemoryStore())
        self._until(reachable, lambda: self._describe_master(why))
        try:
            # A second server for index 0 finds the first this way, and the two are then told apart by name.
            raw = within(5 if taken else 60, lambda: stores.connect(self.host, self.port, 3 if taken else 50))
            if taken and not self._is_served_for_us(raw):
                raise RuntimeError("the store belongs to another job")
        except (RuntimeError, TimeoutError):
            raise JoinError(
                f"The master port {self.port} on {self.host} is taken: another program is already using it. "
                "End that program, or choose another port with --master-port or MASTER_PORT."
            ) from None
        return self._server if self._server and not self._is_elsewhere(raw) else raw

    def _is_served_for_us(self, raw: torch.distributed.Store) -> bool:
        """A server answers a moment before its owner can mark it, so a missing mark proves nothing at first."""
        keys = Store(raw, self.prefix)
        return any(keys.peek("join/served") for _ in pauses(limit=_OWNER_S))

    def _is_elsewhere(self, raw: torch.distributed.Store) -> bool:
        token = uuid.uuid4().hex
        # Not `set`, which returns before the server has the value, and so could lose the race to another connection.
        assert self._server is not None
        Store(self._server, self.prefix).claim(f"join/server/{token}", True)
        return not Store(raw, self.prefix).peek(f"join/server/{token}")

    def _describe_master(self, why: str | None) -> str:
        return (
            f"the master at {self.host}:{self.port}, which is unreachable ({why}). Check that {self.noun} 0 has "
            "started there, that the master address and port are the same everywhere, and that its firewall lets "
            f"this host in: `{network.firewall_rule(None, self.port)}`"
        )

    def _register(self) -> list[dict[str, Any]]:
        own = {
            "token": uuid.uuid4().hex,
            "index": self.index,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "stack": network.network_stack(),
            "route": network.route_to(self.host),
            "platform": sys.platform,
            "size": self.size,
            "torch": torch.__version__.split("+")[0],
            **self.facts,
        }
        holder = self._keys.claim(f"member/{self.index}", own)
        if holder["token"] != own["token"]:
            both = " and ".join(f"{each['host']} ({each['route']}, process {each['pid']})" for each in (holder, own))
            self._fail(
                f"{self.noun.capitalize()} {self.index} is taken twice: by {both}. Give each {self.noun} its own "
                f"{'--node-rank' if self.noun == 'node' else 'RANK'} from 0 to {self.size - 1}, and each job its own "
                "master port."
            )
        first = self._keys.claim("first", own)
        for key, what, remedy in (
            ("size", "world sizes", "Use the same --nnodes (or WORLD_SIZE) everywhere."),
            ("torch", "torch versions", "Install the same version on every host."),
        ):
            if first[key] != own[key]:
                values = ", ".join(f"{self._name(each)} has {each[key]}" for each in (first, own))
                self._fail(f"The {self.noun}s have different {what}: {values}. {remedy}")
        members: list[dict[str, Any]] = self._collect("member", dict)
        return members

    def _collect(self, stage: str, shape: Any) -> list[Any]:
        """Everyone's `stage/INDEX`. The last to come makes the list, so the rest read one key and not all."""
        if self._keys.add(f"{stage}s") == self.size:
            self._keys.set(f"{stage}/all", [self._keys.peek(f"{stage}/{index}") for index in range(self.size)])
            self._keys.set(f"{stage}/complete", True)

        def describe() -> str:
            missing = [index for index in range(self.size) if self._keys.peek(f"{stage}/{index}") is None]
            if self.on_one_host:
                return (
                    f"missing {name_ranks(missing, self.noun)} of {self.size}. Check that each has started on this "
                    "host, and that none has crashed. If some are on other hosts, LOCAL_WORLD_SIZE must count only "
                    "this host's"
                )
            return (
                f"missing {name_ranks(missing, self.noun)} of {self.size}. Check that each has started, that none "
                f"has crashed, and that each can reach the master at {self.host}:{self.port} (a firewall there needs "
                f"`{network.firewall_rule(None, self.port)}`)"
            )

        self._until(lambda: self._keys.peek(f"{stage}/complete"), describe)
        return list(self._keys.peek(f"{stage}/all", list[shape]))

    def _own_address(self, members: list[dict[str, Any]]) -> str:
        """On the master's host its name may resolve to loopback, so the route to a peer elsewhere decides."""
        own = members[self.index]
        if self.on_one_host and all(other["stack"] == own["stack"] for other in members):
            return network.LOOPBACK
        if network.is_loopback(own["route"]):
            for other in members:
                if other["stack"] != own["stack"] and not network.is_loopback(other["route"]):
                    with suppress(OSError):
                        return network.route_to(other["route"])
        return str(own["route"])

    def _test_pairs(self, members: list[dict[str, Any]], address: str) -> None:
        leaders = {member["stack"]: member["index"] for member in reversed(members)}.values()
        with network.listening(address) as port:
            self._keys.set(f"listener/{self.index}", [address, port])
            listeners = self._collect("listener", tuple[str, int])
            peers = [index for index in leaders if index != self.index and self.index in leaders]

            def probe(index: int) -> str | None:
                if network.is_loopback(listeners[index][0]):
                    return "that is a loopback address; unset GLOO_SOCKET_IFNAME there"
                return network.why_unreachable(listeners[index][0], listeners[index][1], _PROBE_S)

            with ThreadPoolExecutor(32) as pool:
                faults = [[index, why] for index, why in zip(peers, pool.map(probe, peers), strict=True) if why]
            self._keys.set(f"probe/{self.index}", faults)
            results = self._collect("probe", list[tuple[int, str]])
        lines = [
            f"  {self._name(members[source])} cannot reach {self._name(members[target])} at "
            f"{listeners[target][0]}:{listeners[target][1]}: {why}.\n    On {members[target]['host']}, run: "
            f"{network.firewall_rule(listeners[source][0], platform=members[target]['platform'])}"
            for source, faults in enumerate(results)
            for target, why in faults
        ]
        if lines:
            self._fail(
                f"The {self.noun}s reach the master but not each other. Gloo and NCCL use arbitrary ports, so each "
                "host's firewall must accept all TCP from its peers.\n" + "\n".join(lines[:20])
            )

    def _name(self, member: dict[str, Any]) -> str:
        return f"{self.noun} {member['index']} on {member['host']}"

    def _until(self, done: Callable[[], bool], describe: Callable[[], str]) -> None:
        for _ in pauses(0.2):
            if error := self._keys.peek("error", str):
                self._fail(error)
            if done():
                return
            waited = time.monotonic() - self._began
            if waited > self.timeout:
                self._fail(
                    f"Gave up after {self.timeout:g} s of waiting for {describe()}. If it is only slow to start, "
                    "raise --join-timeout (ddp_join_timeout in the training arguments)."
                )
            if waited > self._next_note:
                self._next_note = waited + _NOTE_EVERY_S
                who = f"{self.noun.capitalize()} {self.index}"
                logger.warning(f"{who} has been waiting {waited:.0f} s (limit {self.timeout:g} s) for {describe()}.")

    def _fail(self, message: str) -> NoReturn:
        with suppress(torch.distributed.DistError):  # the master leaves as soon as all have been told
            message = self._keys.claim("error", message)
            self._keys.add("told")
            if self._server:
                # The others learn the cause from the store, which may end with this process.
                for _ in pauses(limit=_LINGER_S):
                    if self._keys.add("told", 0) >= max(self.size, 2):
                        break
        raise JoinError(message)
