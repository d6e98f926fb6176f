"""Two background threads for each rank.

One talks to the store: heartbeats, alarms, and reading the others' statuses when this rank has waited too long.
It can block for good when the store's host freezes, so the other, which keeps the clock, never touches the store.
"""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import psutil
from torch.distributed import DistError

from hf_ddp_ext.distributed import compat
from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.distributed.store import Store
from hf_ddp_ext.environments import torchrun
from hf_ddp_ext.log import logger
from hf_ddp_ext.monitor import diagnosis
from hf_ddp_ext.monitor.local_peers import MEMORY, LocalPeers, StatusFile
from hf_ddp_ext.monitor.position import Position, Wait
from hf_ddp_ext.monitor.rank_status import Status
from hf_ddp_ext.monitor.report import Report, without_blocking
from hf_ddp_ext.monitor.shutdown import Shutdown

TICK_S = 0.2
BEAT_S = 1.0
WARN_AFTER_S = 60.0
_WARN_EVERY_S = 600.0
# How long the training thread gets to notice a peer's failure by itself, before its connections are cut.
_GRACE_S = 0.2
_ABORT_LIMIT_S = 15.0
_FREEING_LIMIT_S = 30.0


class Watcher:
    """Sends this rank's heartbeats, finds out why it waits, and frees it or ends the job when a peer has failed."""

    def __init__(
        self,
        store: Store,
        rank: int,
        size: int,
        group: Group,
        position: Position,
        box: StatusFile,
        on_cancel: Callable[[str, Report], None],
    ) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._group = group
        self._position = position
        self._box = box
        self.hang_timeout = 0.0
        self.failure: tuple[str, Report] | None = None
        """The first failure in the group of that name."""
        self.preemptions = 0
        self.asks_for_time = False
        """Set after SIGTERM, while this rank may yet get to a checkpoint."""
        self._time_asked = (0, 0.0)
        self._stall: tuple[Report, int] | None = None
        self._on_cancel = on_cancel
        self.socket_error: str | None = None
        """Set while the training thread looks for the cause of a communication error."""
        self._peers = LocalPeers(store, rank, box)
        self.shutdown = Shutdown(rank, size, self._peers)

        self._seen: dict[int, tuple[int, float]] = {}
        self._store_host = Status(0, host="the master's host", phase="an unknown place")
        self._store_error = False
        self._fatal: Report | None = None
        self._last_contact = 0.0
        self._beat_at = 0.0
        self._warned_at = 0.0
        self._failed_at = 0.0
        self._aborting_since = 0.0
        self._seen_working_at = 0.0
        self._beats = 0
        self._alarms: tuple[int, str] = (0, "")
        self._turn: tuple[list[int] | None, float] = (None, 0.0)
        self._memory: dict[str, int] = {}
        self._launcher = psutil.Process(os.getppid()) if torchrun.is_elastic(os.environ) else None
        self._last_words: Callable[[Store], None] | None = None
        self._quiet = threading.Event()
        self._stopped = threading.Event()
        self._measure()
        self._beat(store)
        self._talker = threading.Thread(target=self._talk, name="hf_ddp_ext-heartbeat", daemon=True)
        self._keeper = threading.Thread(target=self._keep_time, name="hf_ddp_ext-watchdog", daemon=True)
        self._talker.start()
        self._keeper.start()

    @property
    def working_store(self) -> Store | None:
        return None if self._store_error else self._store

    @property
    def seconds_since_time_was_asked(self) -> float:
        """How long ago any rank last had `asks_for_time` set, as far as this one has heard."""
        return self._position.clock - self._time_asked[1]

    @property
    def stall_report(self) -> Report | None:
        """Why this rank waits, if it is the one of its group that has looked into that."""
        stall = self._stall
        return stall[0] if stall and stall[1] == self._position.moves else None

    def take_stock(self) -> None:
        """When all ranks have met: learn what a report would need if the store were to go the next moment."""
        self._peers.refresh(self._store)
        self._beat(self._store)

    def stop(self, last_words: Callable[[Store], None] | None = None) -> None:
        self._last_words = last_words
        self._quiet.set()
        self._talker.join(10)
        self._stopped.set()
        self._keeper.join()

    # The thread that talks to the store.

    def _talk(self) -> None:
        try:
            store = self._store.reconnect()
            while True:
                self._listen(store)
                self._position.count_collectives_as_progress()
                if self._position.clock - self._beat_at >= BEAT_S:
                    self._peers.refresh(store)
                    self._beat(store)
                    self._judge(store)
                self._last_contact = self._position.clock
                if self._quiet.wait(TICK_S):
                    break
            self._beat(store)
            if self._last_words:
                self._last_words(store)
        except (DistError, _StoreClosing):
            self._store_error = True

    def _beat(self, store: Store) -> None:
        self._beats += 1
        self._beat_at = self._position.clock
        store.set(f"status/{self._rank}", asdict(replace(self._position.status(), beat=self._beats)) | self._memory)
        if known := store.peek("status/0", Status):
            self._store_host = Status(**known)
        if self.preemptions and (count := store.add("time asked", self.asks_for_time)) != self._time_asked[0]:
            self._time_asked = (count, self._position.clock)

    def _listen(self, store: Store) -> None:
        """One counter says whether there is any news, so a quiet job costs one small request a tick."""
        name = self._group.name
        alarms = (store.add("alarms", 0), name)
        if alarms != self._alarms and alarms[0]:
            if fatal := store.peek("fatal", Report):
                self._follow(Report(**fatal), store)
            if failure := store.peek(f"{name}/failure", Report):
                if self.failure is None or self.failure[0] != name:
                    self._failed_at = self._position.clock
                self.failure = (name, Report(**failure))
            if cancel := store.peek(f"{self._group.family}/cancel", tuple[str, Report]):
                self._on_cancel(cancel[0], Report(**cancel[1]))
            self.preemptions = max(self.preemptions, store.peek("preempted", int) or 0)
            if self._rank and store.peek("closing", bool):
                self._beat(store)
                store.add("closed")
                raise _StoreClosing
        self._alarms = alarms

    def _follow(self, report: Report, store: Store) -> None:
        if self._position.call is None and self._position.wait is None and report.kind == "exception":
            # Work that needs no peer, such as saving, may finish.
            self.failure = (self._group.name, report)
            self._fatal = report
        else:
            self.shutdown.follow(report, store)

    def announce_preemption(self, number: int) -> None:
        """From a signal handler, which may have interrupted a call to the store."""

        def announce() -> None:
            with suppress(DistError):
                self._store.set("preempted", number)
                self._store.add("alarms")

        self.preemptions = number
        threading.Thread(target=announce, name="hf_ddp_ext-preempted", daemon=True).start()

    def _judge(self, store: Store) -> None:
        """If this rank has been waiting, find out why, and warn or end the job."""
        wait = self._position.wait
        me = self._position.status()
        if not self._has_waited(me, wait) or not (self.socket_error or self._my_turn(store, me)):
            return
        ranks = wait.ranks if wait else self._group.members
        others = [self._read(rank, store.peek(f"status/{rank}", Status)) for rank in ranks if rank != self._rank]
        self._position.count_collectives_as_progress()
        if self._position.wait is not wait or self._position.clock - self._position.progressed < me.quiet:
            return  # it ended while we were reading
        if me.quiet > BEAT_S:
            diagnosis.infer_waits([me, *(other for other in others if other.group == me.group)])
        if not (wait or me.foreign or self.socket_error):
            store.delete(self._turn_key(me))  # this is a late rank, or none is
            return
        failure = self.failure[1] if self.failure and self.failure[0] == me.group else None
        self._end_on_proof(store, me, others, failure)
        if not self._lost_a_connection:
            self._judge_stall(store, diagnosis.stall(me, others, patient=bool(wait and wait.patient)), failure)

    def _has_waited(self, me: Status, wait: Wait | None) -> bool:
        if me.stack and not (wait or me.foreign):
            self._seen_working_at = self._position.clock
        elif me.foreign and self._seen_working_at > self._position.progressed:
            self._position.progressed = self._seen_working_at  # the time before that was work, and no wait
            return False
        may_be_queued = me.quiet > BEAT_S  # behind a collective on the device, which no stack shows
        is_waiting = wait or (me.call and (me.foreign or may_be_queued))
        if self.socket_error or (is_waiting and me.quiet >= BEAT_S):
            return True
        self._seen.clear()
        return False

    @property
    def _lost_a_connection(self) -> bool:
        error = self.socket_error
        return error is not None and not re.search("timed out|timing out", error, re.IGNORECASE)

    def _end_on_proof(self, store: Store, me: Status, others: list[Status], failure: Report | None) -> None:
        """End the job if the statuses show that waiting cannot help."""
        if failure is None and (report := diagnosis.certain(me, others)):
            self.shutdown.end(report, store)
        if failure and any(
            (other.foreign or other.op)
            and other.op != me.op
            and other.group == me.group
            and min(other.quiet, me.quiet) > _FREEING_LIMIT_S
            for other in others
        ):
            failure.details.append("Some ranks could not be freed from the collective that they were waiting in.")
            self.shutdown.end(replace(failure), store)
        silent = [other for other in others if other.silent > diagnosis.SILENT_AFTER_S]
        if silent and self._lost_a_connection:
            self.shutdown.end(diagnosis.departure(silent[0], me), store)

    def _judge_stall(self, store: Store, stall: diagnosis.Stall | None, failure: Report | None) -> None:
        if stall is None:
            return
        self._stall = (stall.report, self._position.moves)
        if failure:
            stall.report.details.insert(0, f"First cause: {failure.cause}")
        if self.socket_error or (stall.can_end_job and 0 < self.hang_timeout <= stall.seconds):
            self.shutdown.end(stall.report, store)
        elif stall.can_end_job or not self.preemptions:
            self._warn(stall.report, stall.seconds, stall.can_end_job)

    def _turn_key(self, me: Status) -> str:
        return f"judge/{me.group.rsplit('.', 1)[0]}/{me.op is None}"

    def _my_turn(self, store: Store, me: Status) -> bool:
        """One waiting rank of each group reads all statuses, and another takes over if it stops doing so."""
        key = self._turn_key(me)
        now = self._position.clock
        holder = store.peek(key, tuple[int, int])
        if holder != self._turn[0]:
            self._turn = (holder, now)
        if holder and holder[0] != self._rank and now - self._turn[1] < 2 * BEAT_S:
            return False
        store.set(key, [self._rank, self._beats])
        return True

    def _read(self, rank: int, published: dict[str, Any] | None) -> Status:
        status = Status(**published) if published else Status(rank, host="an unknown host")
        beat, since = self._seen.get(rank, (-1, 0.0))
        if beat != status.beat:
            since = self._position.clock
            self._seen[rank] = (status.beat, since)
        status.silent = self._position.clock - since
        return self._refine(status)

    def _refine(self, status: Status) -> Status:
        """Add what only this machine knows: the state of the process, and its position to the last moment."""
        if peer := self._peers.by_rank.get(status.rank):
            status.process = peer.state()
            if status.process != "alive" or status.silent > diagnosis.SILENT_AFTER_S:
                latest = peer.read()
                latest.pop("thread", None)
                status = replace(status, **latest)
            if status.process == "gone":
                peer.explain_death(status)
        return status

    # The thread that keeps time.

    def _keep_time(self) -> None:
        before = time.monotonic()
        while not self._stopped.wait(TICK_S / 2):
            now = time.monotonic()
            self._position.clock += min(now - before, 1.0)
            if int(now * 2) != int(before * 2):
                self._measure()
            before = now
            if not self._quiet.is_set():
                self._free_training_thread()
                self._look_around()

    def _measure(self) -> None:
        with suppress(psutil.Error, OSError):
            free = psutil.virtual_memory().available
            self._memory = {"memory": psutil.Process().memory_info().rss, "host_memory_free": free}
            self._box.write(MEMORY, dict(self._memory))

    def _free_training_thread(self) -> None:
        """Our own waits end by themselves when a peer fails. Other code's collectives need their connections cut."""
        if self.failure is None or self._position.call is None:
            return
        (name, failure) = self.failure
        now = self._position.clock
        if self._aborting_since and now - self._aborting_since > _ABORT_LIMIT_S:
            failure.details.append(f"The {self._group.backend} communicator could not be aborted.")
            self.shutdown.end(failure, None)
        pending = name == self._group.name and not self._group.needs_recovery and not self._aborting_since
        if pending and now - self._failed_at >= _GRACE_S:
            self._aborting_since = now
            self._failed_at = now
            threading.Thread(target=self._abort, args=[name], name="hf_ddp_ext-abort", daemon=True).start()

    def _abort(self, name: str) -> None:
        self._group.abort(name)  # if this raises or never returns, the limit above ends the job
        self._aborting_since = 0.0

    def _look_around(self) -> None:
        me = self._position.status(with_stack=False)
        if me.quiet > diagnosis.SILENT_AFTER_S and "nccl" in self._group.backend:
            self._ask_nccl(me.quiet)
        if not (me.call or me.op or self.socket_error):
            if self._fatal and self._position.status().foreign:
                self.shutdown.follow(self._fatal, self.working_store)
            return
        for rank, peer in self._peers.by_rank.items():
            if peer.state() == "gone" and (other := self._refine(Status(rank))).call and not other.left:
                self.shutdown.end(diagnosis.departure(other, me), self.working_store)
        if self._launcher and not self._launcher.is_running():
            cause = f"The launcher of {me.who} (process {self._launcher.pid}) is gone."
            self.shutdown.end(
                Report.about(me, "vanished", cause, "Start the job again, and resume from its checkpoint."), None
            )
        self._judge_without_store()

    def _ask_nccl(self, quiet: float) -> None:
        errors = compat.nccl_errors()
        if "TIMEOUT" in errors:
            self.shutdown.end(diagnosis.nccl_timeout(self._position.status()), self.working_store)
        # A peer's abort or death breaks links too, and both have better reports, which come first.
        is_explained = self._group.aborted or self._group.needs_recovery or quiet < 3 * diagnosis.SILENT_AFTER_S
        if "COMM_ERROR" in errors and not is_explained:
            self.shutdown.end(diagnosis.nccl_link(self._position.status()), self.working_store)

    def _judge_without_store(self) -> None:
        """If the store does not answer and this rank waits, blame the store's host."""
        out_of_touch = self._position.clock - self._last_contact
        if not (self._store_error or out_of_touch > diagnosis.SILENT_AFTER_S):
            return
        me = self._position.status()
        # Without the others' counts, any collective that this rank has started may be one that it waits in.
        me.foreign = me.foreign or (diagnosis.SOME_COLLECTIVE if me.collectives and not me.op else None)
        if not (me.op or me.foreign or self.socket_error):
            return
        host = self._refine(replace(self._store_host, silent=out_of_touch, op=None))
        seconds = min(out_of_touch, me.quiet)
        if host.left or host.process == "gone":
            if seconds > BEAT_S or self.socket_error:
                self.shutdown.end(diagnosis.departure(host, me), None)
            return
        report = diagnosis.lost_store(me, host, out_of_touch)
        if host.process == "stopped" and (stall := diagnosis.stall(me, [host], patient=False)):
            report = stall.report
        if (self.socket_error and seconds > BEAT_S) or 0 < self.hang_timeout <= seconds:
            self.shutdown.end(report, None)
        self._warn(report, seconds, True)

    # Either thread.

    def _warn(self, report: Report, seconds: float, can_end_job: bool) -> None:
        now = self._position.clock
        after = 10.0 if self.preemptions else WARN_AFTER_S
        if seconds >= after and (not self._warned_at or now - self._warned_at > min(seconds, _WARN_EVERY_S)):
            self._warned_at = now
            self.shutdown.add_frozen_stacks(report, wake=False)
            limit = f" The job ends at {self.hang_timeout:g} s." if can_end_job and self.hang_timeout else ""
            without_blocking(lambda: logger.warning(f"Still waiting.{limit}\n{report.body()}"))


class _StoreClosing(Exception):
    """Rank 0 is exiting in order, and the store with it."""
