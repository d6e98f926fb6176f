"""The jobs that work on a study, as others see them in its system attributes, and asking them to stop.

A job's lease is under "hf_ddp_ext:job:ID". A request to stop is under "hf_ddp_ext:stop", and names the jobs that it
is for, so that a later job goes on with the study. A job that cannot write its end to the study's file, as on a
full disk, leaves an empty file beside it, which needs no room.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import optuna
import psutil

from hf_ddp_ext.environments import network
from hf_ddp_ext.search import compat

LEASE = "hf_ddp_ext:job:"
_STOP = "hf_ddp_ext:stop"
_STOP_VERSION = 1

Lease = dict[str, Any]


def leases(study: optuna.Study) -> dict[str, Lease]:
    """Return the lease of each job that has ever worked on the study, by the job's id."""
    attrs = compat.study_attrs(study)
    stored = {key.removeprefix(LEASE): lease for key, lease in attrs.items() if key.startswith(LEASE)}
    marked = [job for job, lease in stored.items() if not lease["ended"] and _has_end_mark(study, job)]
    return stored | {job: stored[job] | {"ended": True} for job in marked}


def mark_end(study: optuna.Study, job: str) -> None:
    """Say that a job has ended, when that cannot be written to its lease."""
    if mark := _end_mark(study, job):
        with suppress(OSError):
            mark.touch()


def record_marked_ends(study: optuna.Study) -> None:
    """Move what `mark_end` has left into the leases."""
    for job, lease in leases(study).items():
        if (mark := _end_mark(study, job)) and mark.exists():
            compat.set_study_attr(study, LEASE + job, lease)
            mark.unlink(missing_ok=True)


def _end_mark(study: optuna.Study, job: str) -> Path | None:
    path = compat.file_of(study)
    return path and path.with_name(f".{path.name}.hf_ddp_ext-ended-{job}")


def _has_end_mark(study: optuna.Study, job: str) -> bool:
    mark = _end_mark(study, job)
    return mark is not None and mark.exists()


def own_process() -> Lease:
    """Return the part of a lease by which `is_known_alive` knows this process."""
    return {"machine": network.machine(), "pid": os.getpid(), "born": psutil.Process().create_time(), "ended": False}


def is_known_alive(lease: Lease) -> bool | None:
    """Return whether a job lives, or None if it is on another machine and has not said that it has ended."""
    if lease["ended"]:
        return False
    if lease["machine"] != network.machine():
        return None
    try:
        process = psutil.Process(lease["pid"])
        return bool(abs(process.create_time() - lease["born"]) < 2 and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def ask_to_stop(study: optuna.Study, ids: Iterable[str]) -> None:
    compat.set_study_attr(study, _STOP, {"version": _STOP_VERSION, "jobs": sorted(ids)})


def ask_to_end_trial(study: optuna.Study, number: int) -> None:
    compat.set_study_attr(study, f"{_STOP}:{number}", {"version": _STOP_VERSION})


def trials_to_end(study: optuna.Study) -> set[int]:
    return {int(key.rpartition(":")[2]) for key in compat.study_attrs(study) if key.startswith(f"{_STOP}:")}


def asked_to_stop(study: optuna.Study) -> list[str]:
    return list(compat.study_attrs(study).get(_STOP, {}).get("jobs", ()))
