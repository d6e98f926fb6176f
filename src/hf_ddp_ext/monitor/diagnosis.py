"""From the ranks' statuses to a report. Pure functions: no clock, no store."""

from collections.abc import Sequence
from dataclasses import dataclass

from hf_ddp_ext.log import name_ranks, ranks_by_value
from hf_ddp_ext.monitor.rank_status import Status
from hf_ddp_ext.monitor.report import MEMORY_ADVICE, Report, sentence

SILENT_AFTER_S = 3.0
# Ranks send their heartbeats at different moments, so the status of a healthy rank can be this old.
_STATUS_AGE_S = 1.5
SOME_COLLECTIVE = "a collective"
_PROVES_NOTHING = (SOME_COLLECTIVE, "send", "recv", "send_object_list", "recv_object_list")
_ALL_MUST_CALL = (
    "All ranks must make the call. Run train(), evaluate(), predict() and hyperparameter_search() on every rank, "
    "and keep only printing and saving under `if trainer.is_world_process_zero():`."
)
SAME_OPERATIONS = (
    "Make the same calls on all ranks, in the same order. Look for code that depends on the rank, or on what a rank "
    "did in earlier trials."
)
_ALL_MUST_SAVE = (
    "Call save_model() on all ranks, not under `if trainer.is_world_process_zero():`. With FSDP and DeepSpeed it "
    "gathers the weights from every rank, and Trainer itself lets only one of them write."
)


@dataclass
class Stall:
    """A wait that has lasted `seconds`, and the report for it if it should never end."""

    report: Report
    seconds: float
    """Time without progress."""
    can_end_job: bool


def infer_waits(statuses: Sequence[Status]) -> None:
    """Mark the ranks that wait where no stack shows it, as in DDP's reducer or behind a queued NCCL collective.

    A quiet rank is taken to wait if some other rank has started fewer collectives, or fell silent at an earlier
    point. That is a guess, so it can start the hang timeout but never proves a deadlock.
    """
    for each in statuses:
        behind = any(other.last_op == each.last_op and other.collectives < each.collectives for other in statuses)
        behind |= any(other.silent > SILENT_AFTER_S and other.last_op < each.last_op for other in statuses)
        if behind and each.call and not each.op and each.quiet >= 1:
            each.foreign = each.foreign or SOME_COLLECTIVE


def certain(me: Status, others: Sequence[Status]) -> Report | None:
    """A report if the wait of `me` can never end."""
    # Two ranks prove a deadlock, but the report should also say where the rest are.
    have_all_arrived = all(each.op and each.ops == me.ops for each in others if each.group == me.group)
    is_settled = have_all_arrived or me.quiet > SILENT_AFTER_S
    for other in others:
        same_group = other.group == me.group
        if (other.left or other.process == "gone") and not (same_group and other.ops >= me.ops and me.op):
            return departure(other, me)
        if not same_group or not me.op:
            continue
        # It is blocked in a collective that this rank, which waits for it, has not started.
        ahead = other.last_op == me.last_op and other.collectives > me.collectives and other.ops < me.ops
        inside = other.foreign is not None and not other.foreign.endswith(_PROVES_NOTHING)
        nobody_works = all(each.op or each.foreign for each in others)
        blocked = inside and ahead and nobody_works and min(other.quiet, me.quiet) > SILENT_AFTER_S
        if (is_settled and _have_crossed(me, other)) or (blocked and other.silent < SILENT_AFTER_S):
            return _deadlock([each for each in (me, *others) if each.op or each.foreign])
    return None


def _have_crossed(me: Status, other: Status) -> bool:
    """Tell whether two members of a group are at the same number of operations, but in different ones."""
    if other.op is None or other.ops != me.ops or _is_frozen(other):  # a frozen rank's `op` is older than its `ops`
        return False
    are_collectives = me.collective is not None and other.collective is not None
    return other.op != me.op or (are_collectives and other.collective != me.collective)


def _deadlock(waiting: Sequence[Status]) -> Report:
    def place(status: Status) -> str:
        is_ambiguous = any(peer.op == status.op and peer.collective != status.collective for peer in waiting)
        return f"{status.op} ({status.collective})" if is_ambiguous else status.op or status.foreign or ""

    places = ranks_by_value((each.rank, place(each)) for each in waiting)
    cause = "Deadlock: " + "; ".join(f"{ranks} waiting in {name}" for name, ranks in places.items()) + "."
    names = [place(each) for each in waiting]
    odd = min(waiting, key=lambda each: (names.count(place(each)), "()" not in str(each.op)))
    remedy = _remedy_for_missed_call(cause) if "()" in cause else SAME_OPERATIONS
    return Report.about(odd, "deadlock", cause, remedy, _stacks(waiting))


def departure(other: Status, me: Status) -> Report:
    if other.left or (other.call is None and other.process == "gone"):
        how = "exited" if other.left else "exited or was killed"
        cause = (
            f"{sentence(other.who)} {how} (last seen in {other.where}) while rank {me.rank} waits for it in "
            f"{me.op or me.foreign or me.call}."
        )
        return Report.about(other, "exit", cause, _remedy_for_missed_call(cause), _stacks([me]))
    if other.crash == "Aborted" and other.foreign:  # which is how gloo treats a message of the wrong size
        cause = (
            f"{sentence(other.who)} was aborted by gloo inside {other.crashed_in}() ({other.foreign}) in "
            f"{other.where}, as happens when the tensors' shapes or dtypes differ between ranks."
        )
        remedy = (
            "Give that call tensors of one shape on all ranks: pad them with accelerator.pad_across_processes(), or "
            "use hf_ddp_ext.distributed_concat(), which pads by itself."
        )
        return Report.about(other, "mismatch", cause, remedy, _stacks([other]))
    cause = f"{sentence(other.who)} vanished without an exception in {other.where}."
    if other.crash:
        remedy = "It crashed in native code. Look at the call in which it died, and at its output above."
        return Report.about(other, "vanished", f"{cause} It crashed: {other.crash}.", remedy, _stacks([other]))
    remedy = "It was killed, or crashed in native code. The launcher's output has the signal."
    if other.was_oom_killed or other.host_memory_free < other.memory / 4:
        cause += (
            f" It was using {_size(other.memory)} of memory, with {_size(other.host_memory_free)} free on its host."
        )
        remedy = f"Suspect the kernel's out-of-memory killer (`dmesg -T | grep -i kill`). {MEMORY_ADVICE}"
    return Report.about(other, "vanished", cause, remedy)


def stall(me: Status, others: Sequence[Status], patient: bool) -> Stall | None:
    """Who keeps `me` waiting, and for how long. A `patient` wait is for work that may take any time."""
    op = me.op or me.foreign or me.phase
    frozen = [other for other in others if _is_frozen(other)]
    busy = [other for other in others if not (_is_frozen(other) or other.op or other.foreign)]
    if late := frozen if frozen and patient else frozen + busy:
        # A rank that still beats may have made progress since its last heartbeat, so that time does not count.
        idle = {other.rank: other.quiet for other in busy}
        idle |= {other.rank: other.silent + (0 if other.op else other.quiet) for other in frozen}
        worst = max(late, key=lambda other: idle[other.rank])
        seconds = min(me.quiet, idle[worst.rank])
        late = [other for other in late if idle[other.rank] >= min(seconds / 2, seconds - _STATUS_AGE_S)]
        waiting = name_ranks(
            each.rank for each in (me, *others) if each not in late and (each.op or each.foreign or each is me)
        )
        duration = f" for {seconds:.0f} s" if seconds >= 1 else ""  # after ddp_timeout it may not have been watched
        cause = (
            f"{sentence(worst.who)} has made no progress{duration} in {worst.where}{_symptom(worst)}. "
            f"Waiting for it at {op}: {waiting}."
        )
        remedy = "Look at what the late rank is doing. If it is only slow, raise ddp_hang_timeout (0 turns it off)."
        report = Report.about(worst, "hang", cause, remedy, _stacks(late))
        report.frozen = [other.rank for other in frozen]
        return Stall(report, seconds, bool(frozen) or not patient)
    everyone = [me, *others]
    seconds = min(each.quiet for each in everyone)
    places = {each.op or each.foreign for each in everyone} - {SOME_COLLECTIVE, None}
    is_one_host = len({each.host for each in everyone}) == 1
    if (len(places) > 1 or is_one_host) and all(each.collective or each.foreign for each in everyone):
        return Stall(_deadlock(everyone), seconds, True)  # it is not certain, since a transfer may only be slow
    if patient or all(other.foreign or other.op == me.op for other in others):
        cause = f"All ranks have been waiting in {op} for {seconds:.0f} s ({me.where})."
        remedy = (
            "Look for a slow storage, sampler or Optuna callback on rank 0."
            if patient
            else "Either the link between the hosts is down (try `hf-ddp doctor`), or the ranks call different "
            "collectives. If it is only slow, raise ddp_hang_timeout."
        )
        report = Report("network", cause, remedy, trial=me.trial, step=me.step, details=_stacks([me, *others]))
        return Stall(report, seconds, not patient)
    return None


def stuck(me: Status) -> Report:
    """Report a rank that makes no progress, when nothing is known of the others."""
    waiting = f", waiting in {me.op or me.foreign}" if me.op or me.foreign else ""
    cause = f"{sentence(me.who)} makes no progress in {me.where}{waiting}."
    return Report.about(me, "hang", cause, "Look at what that rank is doing.", _stacks([me]))


def nccl_timeout(me: Status) -> Report:
    cause = f"An NCCL collective of {me.who} has outlasted ddp_timeout, in {me.where}."
    remedy = "Some rank did not join it. Check that all ranks make the same calls; if one is slow, raise ddp_timeout."
    return Report.about(me, "hang", cause, remedy, _stacks([me]))


def nccl_link(me: Status) -> Report:
    cause = f"NCCL has lost a connection of {me.who}, in {me.where}."
    remedy = "Run with NCCL_DEBUG=WARN to see which, check that link, and resume from the last checkpoint."
    return Report.about(me, "hang", cause, remedy, _stacks([me]))


def lost_store(me: Status, host: Status, seconds: float) -> Report:
    """Nothing is known of the others but what `host`, whose machine has the store, last said."""
    cause = (
        f"{sentence(me.who)} lost contact with the job's store {seconds:.0f} s ago, in {me.where}. The store is with "
        f"{host.who}, last seen in {host.where}."
    )
    remedy = (
        f"The network link to {host.host} is cut, or that host or its launcher has stopped. Read its output, and "
        "test the network with `hf-ddp doctor`."
    )
    return Report.about(host, "network", cause, remedy)


def _is_frozen(other: Status) -> bool:
    # A rank whose collective has just timed out may not have watched the heartbeats for long enough to miss any.
    return other.silent > SILENT_AFTER_S or other.process == "stopped"


def _remedy_for_missed_call(cause: str) -> str:
    return _ALL_MUST_SAVE if "save_model()" in cause else _ALL_MUST_CALL


def _symptom(status: Status) -> str:
    if status.process == "stopped":
        return ": it is stopped by a signal (SIGSTOP, or a debugger)"
    if status.silent <= SILENT_AFTER_S:
        return ""
    if not status.beat:
        return ": it has never sent a heartbeat, so it has not yet built its arguments or its Trainer"
    if status.process == "alive":
        return ": its heartbeat has stopped, so native code holds the GIL or its network link is cut"
    return ": its heartbeat has stopped, so it is frozen, holds the GIL or is dead, or its network link is cut"


def _stacks(statuses: Sequence[Status]) -> list[str]:
    def text(status: Status) -> str:
        return "\n".join(
            [f"in {status.where}:" if status.stack else f"in {status.where}", *(f"  {line}" for line in status.stack)]
        )

    groups = ranks_by_value((status.rank, text(status)) for status in statuses)
    return [line for stack, ranks in list(groups.items())[:4] for line in f"{sentence(ranks)} {stack}".split("\n")]


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
