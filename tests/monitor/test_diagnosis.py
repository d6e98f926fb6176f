"""From the ranks' statuses to a report. No process is started."""

import pytest

from hf_ddp_ext.monitor import diagnosis
from hf_ddp_ext.monitor.rank_status import Status


def status(rank, **facts):
    return Status(rank, **{"host": "a", "call": "train()", "group": "all.0", "ops": 5, "quiet": 9.0} | facts)


WAITING = {"op": "the next batch", "collective": "a gather"}


@pytest.mark.parametrize(
    ("other", "kind"),
    [
        ({"op": "a checkpoint", "collective": "a gather"}, "deadlock"),
        ({"op": "the next batch", "collective": "a barrier"}, "deadlock"),
        ({"ops": 4, "foreign": "all_reduce", "collectives": 1}, "deadlock"),
        ({"ops": 4, "left": True}, "exit"),
        ({"ops": 4, "process": "gone"}, "vanished"),
        ({"ops": 4, "process": "gone", "crash": "Aborted", "foreign": "all_gather"}, "mismatch"),
        (WAITING, None),
        ({"ops": 4}, None),
        ({"ops": 4, "foreign": "recv", "collectives": 1}, None),
        ({"op": "a checkpoint", "silent": 9.0}, None),
        ({"op": "a checkpoint", "group": "other.0"}, None),
    ],
)
def test_only_proof_ends_a_job_at_once(other, kind):
    report = diagnosis.certain(status(0, **WAITING), [status(1, **other)])
    assert (report and report.kind) == kind


def test_the_rank_that_has_been_idle_longest_is_blamed():
    stall = diagnosis.stall(status(0, **WAITING), [status(1, quiet=1.0), status(2, quiet=8.0)], patient=False)
    assert (stall.report.rank, stall.seconds, stall.can_end_job) == (2, 8.0, True)


@pytest.mark.parametrize(("other", "can_end_job"), [({}, False), ({"silent": 5.0}, True)])
def test_a_patient_wait_ends_the_job_only_for_a_frozen_rank(other, can_end_job):
    assert diagnosis.stall(status(0, op="the study"), [status(1, **other)], patient=True).can_end_job == can_end_job


@pytest.mark.parametrize(("host", "kind"), [("a", "deadlock"), ("b", "network")])
def test_the_network_is_blamed_only_between_hosts(host, kind):
    assert diagnosis.stall(status(0, **WAITING), [status(1, host=host, **WAITING)], patient=False).report.kind == kind


def test_a_deadlock_is_reported_once_every_rank_has_been_heard_from():
    def report(waited, third):
        me, crossed = status(0, quiet=waited, **WAITING), status(1, op="a checkpoint")
        return diagnosis.certain(me, [crossed, status(2, **third)])

    assert report(1.0, {"ops": 4}) is None
    assert report(1.0, {"ops": 4, "op": "an earlier wait"}) is None
    assert "ranks 1-2 waiting in a checkpoint" in report(1.0, {"op": "a checkpoint"}).cause
    assert "rank 1 waiting in a checkpoint" in report(4.0, {"ops": 4}).cause


def test_a_late_rank_with_an_older_heartbeat_is_named_too():
    others = [status(1, quiet=0.1), status(2, quiet=0.8), status(3, quiet=2.0)]
    details = diagnosis.stall(status(0, **WAITING), others, patient=False).report.details
    assert details == ["Ranks 2-3 in start-up"]
