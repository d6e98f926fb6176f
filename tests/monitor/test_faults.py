"""Hangs, deaths and preemption. `faults.py` is the long version."""

import builtins
import contextlib
import io
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import optuna
import psutil
import pytest
import torch
import torch.distributed as dist

import faults
import hf_ddp_ext
import strict_nccl
import toys
from harness import wait_for
from hf_ddp_ext.monitor import diagnosis, patience
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.rank_status import Status
from hf_ddp_ext.monitor.report import FILE_NAME
from hf_ddp_ext.search.study.storage import journal
from toys import at_step, trainer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


@pytest.fixture(scope="module")
def expected():
    return faults.unbroken()


def report_in(ranks):
    return json.loads((ranks.folder / "out" / FILE_NAME).read_text())


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fault", "agent", "words"),
    [
        (("exception", 1, "backward", 4), True, ["step 5", "ValueError: injected"]),
        (("out of memory", 0, "evaluation", 4), False, ["per_device_eval_batch_size"]),
        (("sleep", 2, "data", 4), False, ["<lambda> (", "faults.py", "ranks 0-1"]),
        (("held GIL", 0, "forward", 4), False, ["GIL", *["hold_the_gil"] * (sys.platform == "linux")]),
        (("SIGSTOP", 0, "metrics", 4), False, ["stopped by a signal"]),
        (("SIGSTOP", 1, "callback", 4), True, ["stopped by a signal", "step 4"]),
        (("SIGKILL", 0, "saving", 4), False, ["step 4, saving a checkpoint", "It was killed"]),
        (("segfault", 2, "forward", 4), True, ["step 5", "Segmentation fault", "crash ("]),
        (("early exit", 0, "callback", 4), False, ["All ranks must make the call"]),
        (("early exit", 1, "data", 4), True, ["exited"]),
        *((("SIGTERM", 1, phase, 4), True, ["saved a checkpoint at step"]) for phase in faults.PHASES),
        (("SIGTERM", 2, "evaluation", 12), False, ["step 12"]),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else "",
)
@pytest.mark.long_cases("strict-(?!exception|SIGKILL|sleep-)")
def test_a_fault_is_named_and_the_job_resumes(ranks, each_backend, fault, agent, words):
    output = faults.try_fault(ranks, fault, faults.unbroken(each_backend), agent).output
    last = output.rpartition("why the job ended")[2]
    assert all(word in last for word in words), output


@pytest.mark.sampled
@pytest.mark.parametrize("others", ["train", "barrier", "exit"])
def test_a_call_on_one_rank_only_is_a_deadlock_whatever_the_timeout(ranks, others):
    def body(rank):
        trained = trainer(ddp_hang_timeout=0)
        trained.train()
        if rank == 0:
            trained.evaluate()
        {"train": trained.train, "barrier": dist.barrier, "exit": tuple}[others]()

    outcome = ranks.launch(body, 3, deadline=30)
    report = report_in(ranks)
    assert outcome.codes[0] and "evaluate()" in report["cause"] and "All ranks must" in report["remedy"]


@pytest.mark.parametrize("other", ["barrier", "gather"])
def test_ranks_in_different_collectives_are_in_a_deadlock_that_is_named(ranks, other):
    def body(rank):
        def meet():
            toys.fire()
            group = jobs.current().group
            if rank == 1:
                group.any("a vote", [True])
            elif other == "barrier":
                group.barrier("a vote")
            else:
                group.all_gather_object("a count", 1)

        trainer(callbacks=[at_step(2, meet)], ddp_hang_timeout=0).train()

    assert all(ranks.launch(body, 3, deadline=60).codes) and toys.fired_at(ranks.folder)
    report = report_in(ranks)
    assert report["kind"] == "deadlock" and "rank 1 " in report["cause"] and "a vote" in report["cause"]
    assert {"barrier": "ranks 0, 2 waiting in a vote (a barrier)", "gather": "in a count"}[other] in report["cause"]


def sigterm():
    toys.fire()
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.sampled
@pytest.mark.parametrize(("count", "where"), [(1, "sleep"), (3, "sleep"), (2, "native code")])
def test_sigterm_ends_a_job_that_is_stuck(ranks, count, where):
    def body(rank):
        patience.IDLE_LIMIT_S = 1

        def get_stuck():
            Path(f"stuck-{rank}").touch()
            if where == "native code":  # where Python runs no signal handler
                dist.recv(torch.zeros(1), 1 - rank)
            time.sleep(600 * (rank == count - 1))

        trainer(callbacks=[at_step(2, get_stuck)], ddp_hang_timeout=0).train()

    def terminate(processes):
        wait_for(lambda: len(list(ranks.folder.glob("stuck-*"))) == count)
        time.sleep(0.3)
        processes[0].terminate()

    outcome = ranks.launch(body, count, deadline=60, meanwhile=terminate)
    assert outcome.codes == [143] * count and outcome.output.count("why the job ended") == 1, outcome.output
    report = report_in(ranks)
    assert report["cause"].startswith("SIGTERM") and "get_stuck" in str(report["details"])
    assert "Deadlock" in report["cause"] if where == "native code" else report["rank"] == count - 1


@pytest.mark.slow
@pytest.mark.parametrize("why", ["it has been as slow before", "it computes", "it uploads"])
def test_sigterm_waits_for_a_slow_step(ranks, why):
    def body(rank):
        patience.IDLE_LIMIT_S = 1.5

        def slow(state, *unused):
            if rank == 1 and state.global_step == 2:
                sigterm()
                end = time.monotonic() + 6
                while time.monotonic() < end:
                    torch.ones(1 << 16).sum() if why == "it computes" else time.sleep(0.1)
            elif rank == 1 and why == "it has been as slow before":
                time.sleep(3)

        callback = toys.On(save=slow) if why == "it uploads" else toys.On(step_end=slow)
        trainer(callbacks=[callback], save_strategy="steps", save_steps=2).train()

    outcome = ranks.launch(body)
    assert outcome.codes == [143, 143] and toys.fired_at(ranks.folder)
    assert (ranks.folder / "out/checkpoint-2").exists() and "why the job ended" not in outcome.output


@pytest.mark.sampled
@pytest.mark.parametrize(("count", "size"), [(1, 1), (3, 3), (2, 1)])
def test_sigterm_interrupts_an_objective_outside_a_trainer(ranks, count, size):
    def body(rank, stops):
        def objective(trial):
            value = trial.suggest_float("x", 0, 1)
            if not stops:
                return value
            Path(f"began-{rank}").touch()
            wait_for(lambda: len(list(Path().glob("began-*"))) == count)
            if rank == count - 1:
                sigterm()
            if size > 1 and rank < 2:  # these wait for the last rank, in a plain loop and in a Trainer
                trainer().train() if rank else dist.all_reduce(torch.ones(1))
            with contextlib.suppress(BaseException):
                time.sleep(600)
            return -1

        options = {"storage": "study.log", "study_name": "search", "load_if_exists": True, "catch": Exception}
        study = hf_ddp_ext.optimize(objective, max_trials=count // size, ranks_per_trial=size, **options)
        return sorted(each.value for each in study.trials if each.state.name == "COMPLETE")

    outcome = ranks.launch(lambda rank: body(rank, True), count, deadline=60)
    assert outcome.codes == [143] * count and toys.fired_at(ranks.folder), outcome.output
    trials = optuna.load_study(study_name="search", storage=journal(ranks.folder / "study.log")).trials
    interrupted = [each.params["x"] for each in trials if "preempted" in each.user_attrs.get("failure", "")]
    assert len(interrupted) == count // size
    assert ranks.agreed(lambda rank: body(rank, False), count) == sorted(interrupted)


def test_sigterm_for_a_child_or_for_a_handler_that_has_replaced_ours_ends_nothing(ranks):
    def body(rank):
        def end_a_child():
            child = multiprocessing.Process(target=time.sleep, args=[2])
            child.start()
            child.terminate()
            child.join()
            time.sleep(1)

        def handle_it():
            signal.signal(signal.SIGTERM, lambda *unused: toys.fire())
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)

        return trainer(callbacks=[at_step(2, end_a_child), at_step(4, handle_it)]).train().global_step

    assert ranks.agreed(body, 1) == 6 and toys.fired_at(ranks.folder)


@pytest.mark.slow
def test_healthy_slowness_is_no_fault(ranks):
    def body(rank):
        # Rank 1 has the longer shard, all ranks are slow in the metrics, and rank 0 goes on alone at the end.
        own = toys.with_loader(toys.loader(toys.points(4 + 36 * rank)))
        model = toys.Regressor(spy=lambda hidden, row: hidden.requires_grad or time.sleep(0.4))
        metrics = {"compute_metrics": lambda _: faults.ctypes.PyDLL(None).sleep(4) or {}}
        upload = toys.On(train_end=lambda *_: rank == 0 and time.sleep(3))
        trained = trainer(model, own, [upload], options=metrics, ddp_hang_timeout=2, ddp_timeout=3)
        trained.evaluate()
        trained.train()
        trained.save_model()

    ranks.run(body)
    assert "Still waiting" not in ranks.output and "c10d" not in ranks.output


@pytest.mark.slow
def test_a_wait_does_not_include_the_time_that_all_ranks_spent_alike_before_it(ranks):
    def body(rank):
        def work_and_meet():
            pair = dist.new_group([0, 1])  # no counter shows the collectives of a smaller group
            time.sleep(7 + 3 * (rank > 0))
            if rank < 2:
                dist.all_reduce(torch.ones(1), group=pair)
                toys.fire()

        trainer(callbacks=[at_step(2, work_and_meet)], ddp_hang_timeout=6).train()

    ranks.run(body, 3)
    assert (ranks.folder / "fired").exists()


def test_a_rank_that_exits_inside_a_call_starts_no_collective(ranks):
    """NCCL's shutdown is a collective, which would be matched with the peers' all-reduce."""

    def body(rank):
        def leave(hidden, row):
            if rank == 1 and trained.state.global_step == 2:
                toys.fire()
                sys.exit(0)

        def note(group, kind, *args):
            Path(f"began-{kind}").touch()
            return start(group, kind, *args)

        start, strict_nccl.StrictNCCL._start = strict_nccl.StrictNCCL._start, note
        trained = trainer(toys.Regressor(spy=leave))
        trained.train()

    ranks.use("strict")
    ranks.launch(body, 3, deadline=60)
    assert (ranks.folder / "fired").exists() and (ranks.folder / "began-all_reduce").exists()
    assert not (ranks.folder / "began-shutdown").exists()
    assert (report_in(ranks)["kind"], report_in(ranks)["rank"]) == ("exit", 1)


def test_the_warning_comes_before_the_end_and_groups_identical_stacks(ranks):
    def body(rank):
        from hf_ddp_ext.monitor import watcher

        watcher.WARN_AFTER_S = 2

        def nap_in_user_code():
            time.sleep(5 * (rank > 1))

        trainer(callbacks=[at_step(2, nap_in_user_code)], ddp_hang_timeout=0).train()

    ranks.run(body, 4)
    assert (
        "Still waiting" in ranks.output and "Ranks 2-3 in step 2" in ranks.output and "nap_in_user_code" in ranks.output
    )


def test_a_crash_before_train_is_the_first_cause_and_reaches_the_error_file(ranks):
    def body(rank):
        trained = trainer()
        if rank == 1:
            raise FileNotFoundError("no such data")
        trained.train()

    outcome = ranks.launch(body, env=lambda rank: {"TORCHELASTIC_ERROR_FILE": f"error-{rank}.json"})
    assert outcome.codes == [1, 1] and "no such data" in outcome.output.rpartition("why the job ended")[2]
    pointer, cause = (json.loads((ranks.folder / f"error-{rank}.json").read_text())["message"] for rank in range(2))
    assert "no such data" in cause["message"] and "rank 1" in pointer["message"]
    assert int(cause["extraInfo"]["timestamp"]) < int(pointer["extraInfo"]["timestamp"])


def test_sigterm_to_every_process_still_saves_and_users_handlers_run(ranks):
    def body(rank):
        def own_handler(number, frame):
            Path(f"handled-{rank}").touch()

        signal.signal(signal.SIGTERM, own_handler)

        def pause():
            Path(f"ready-{rank}").touch()
            wait_for(Path("sent").exists)
            time.sleep(0.5)  # long enough for a dying worker to be noticed

        try:
            trainer(
                callbacks=[at_step(2, pause)], dataloader_num_workers=1, train=toys.points(400), max_steps=40
            ).train()
        finally:
            assert signal.getsignal(signal.SIGTERM) is own_handler

    def signal_all(processes):
        wait_for(lambda: len(list(ranks.folder.glob("ready-*"))) == 2)
        family = [
            each
            for process in processes
            for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children())
        ]
        assert len(family) == 4
        for each in family:
            each.terminate()
        (ranks.folder / "sent").touch()

    outcome = ranks.launch(body, meanwhile=signal_all)
    assert outcome.codes == [143, 143], outcome.output
    assert len(list(ranks.folder.glob("handled-*"))) == 2 and (ranks.folder / "out/checkpoint-2/optimizer.pt").exists()


def test_ctrl_c_on_one_rank_ends_all(ranks):
    def body(rank):
        trainer(
            callbacks=[at_step(2, lambda: rank == 1 and os.kill(os.getpid(), signal.SIGINT))], max_steps=10**6
        ).train()

    outcome = ranks.launch(body, 3, deadline=30)
    assert all(outcome.codes) and "KeyboardInterrupt" in report_in(ranks)["cause"]
    assert "Traceback" not in outcome.output and "resume_from_checkpoint=True" in outcome.output


def test_resuming_passes_over_a_checkpoint_that_stock_left_half_written(ranks, expected):
    ranks.launch(lambda rank: faults.train(rank, ("SIGTERM", 0, "callback", 3)), 3)
    (ranks.folder / "out" / "checkpoint-99").mkdir()
    assert ranks.agreed(lambda rank: faults.train(rank, resume=True), 3) == expected


def test_ranks_blocked_behind_a_queued_collective_count_as_waiting():
    """How NCCL looks from outside: nobody is inside torch.distributed, but one rank has queued less."""
    statuses = [Status(rank, call="train()", quiet=40, collectives=8 - (rank == 2), beat=1) for rank in range(3)]
    diagnosis.infer_waits(statuses)
    stall = diagnosis.stall(statuses[0], statuses[1:], patient=False)
    assert (stall.report.rank, stall.seconds) == (2, 40) and "ranks 0-1" in stall.report.cause


@pytest.mark.parametrize(("silent", "seconds"), [(1.25, 1.0), (5.0, 6.0)])
def test_the_time_since_the_last_heartbeat_counts_only_against_a_frozen_rank(silent, seconds):
    waiting, late = Status(0, op="a barrier", quiet=40), Status(1, quiet=1.0, silent=silent, beat=1)
    assert diagnosis.stall(waiting, [late], patient=False).seconds == seconds


@pytest.mark.parametrize(("host", "kind"), [("a", "deadlock"), ("b", "network")])
def test_the_network_is_suspected_only_between_hosts(host, kind):
    me, other = (Status(rank, name, foreign="torch.distributed.recv") for rank, name in enumerate(["a", host]))
    assert diagnosis.stall(me, [other], patient=False).report.kind == kind


def test_the_last_heartbeat_of_a_frozen_rank_proves_no_deadlock():
    me = Status(0, op="a vote", collective="a gather", ops=2)
    assert diagnosis.certain(me, [Status(1, op="a vote", collective="a barrier", ops=2)]).kind == "deadlock"
    assert diagnosis.certain(me, [Status(1, op="a vote", collective="a barrier", ops=2, process="stopped")]) is None


@pytest.mark.parametrize("op", [None, "a barrier"])
def test_a_stopped_process_is_frozen_before_its_heartbeat_is_missed(op):
    waiting, stopped = Status(0, op="a barrier"), Status(1, op=op, process="stopped", beat=1)
    report = diagnosis.stall(waiting, [stopped], patient=False).report
    assert report.frozen == [1] and "for 0 s" not in report.cause


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("fault", "agent", "job", "size"),
    [
        (("SIGKILL", 0, "forward", 5), True, "search", 1),
        (("SIGKILL", 2, "saving", 4), False, "optimize", 1),
        (("held GIL", 1, "data", 5), False, "optimize", 3),
        (("Ctrl-C", 1, "callback", 5), True, "search", 3),
        (("sleep, stderr closed", 1, "forward", 3), True, "search", 3),
    ],
    ids=lambda value: "-".join(map(str, value)) if isinstance(value, tuple) else "",
)
@pytest.mark.long_cases("GIL|stderr")
def test_a_fault_in_a_search_loses_no_trial(ranks, fault, agent, job, size):
    faults.try_search_fault(ranks, fault, faults.unbroken(job=job, size=size), agent, job, size)


def test_a_gather_of_unequal_shapes_is_named_with_the_call(ranks):
    def body(rank):
        trained = trainer(callbacks=[at_step(2, lambda: trained.accelerator.gather(torch.ones(4, 3 + rank)))])
        trained.train()

    assert all(ranks.launch(body).codes)
    report = report_in(ranks)
    assert report["kind"] == "mismatch" and "inside gather()" in report["cause"] and "memory" not in str(report)


@pytest.mark.parametrize(("free", "blamed"), [(100 << 20, True), (20 << 30, False)])
def test_memory_is_suspected_only_on_evidence(free, blamed):
    dead = Status(1, call="train()", process="gone", memory=4 << 30, host_memory_free=free)
    assert ("memory" in diagnosis.departure(dead, Status(0)).body()) == blamed


@pytest.mark.slow
def test_the_job_ends_although_nobody_reads_its_stderr(ranks):
    def body(rank):
        def block():
            _, writer = os.pipe()
            os.set_blocking(writer, False)
            os.write(writer, b"x" * (1 << 20))
            os.set_blocking(writer, True)
            os.dup2(writer, 2)
            time.sleep(600 * rank)

        trainer(callbacks=[at_step(2, block)], ddp_hang_timeout=2).train()

    assert ranks.launch(body, deadline=40).codes == [1, 1] and report_in(ranks)["rank"] == 1


def test_the_report_is_printed_although_stderr_and_print_are_replaced(ranks):
    def silence():
        sys.stderr = io.StringIO()  # torch's excepthook does this while it formats a traceback
        builtins.print = lambda *args, **kwargs: None  # many scripts do this on all ranks but the first

    def body(rank):
        stall = at_step(2, lambda: silence() or time.sleep(600 * rank))
        trainer(callbacks=[stall], ddp_hang_timeout=2).train()

    outcome = ranks.launch(body, deadline=40)
    assert report_in(ranks)["rank"] == 1 and outcome.output.count("why the job ended") == 1


@pytest.mark.parametrize("agent", [True, False])
def test_a_peer_prints_the_report_of_a_rank_that_is_slow_to_exit(ranks, agent):
    def body(rank):
        try:
            trainer(callbacks=[at_step(2, lambda: rank == 0 and toys.fail(ValueError("injected")))]).train()
        finally:
            if rank == 0:
                wait_for(lambda: "why the job ended" in Path("launch-1.log").read_text(), 600)

    output = ranks.launch(body, 3, deadline=40, agent=agent).output
    assert output.count("why the job ended") == 1 and "injected" in output.partition("why the job ended")[2]


def test_an_exception_that_was_caught_is_not_blamed_later(ranks):
    def body(rank):
        with pytest.raises(optuna.TrialPruned):
            trainer(callbacks=[at_step(2, lambda: rank == 1 and toys.fail(optuna.TrialPruned()))]).train()
        assert not Path(f"error-{rank}.json").exists() and not Path("out", FILE_NAME).exists()
        trainer().train()

    ranks.run(body, env=lambda rank: {"TORCHELASTIC_ERROR_FILE": f"error-{rank}.json"})


def test_the_report_in_the_temporary_folder_is_private(ranks):
    (temporary := ranks.folder / "tmp").mkdir()

    def body(rank):
        tempfile.tempdir = str(temporary)
        trainer(callbacks=[at_step(2, lambda: toys.fail(KeyError()))]).train()

    ranks.launch(body)
    assert {path.stat().st_mode & 0o077 for path in temporary.glob("hf_ddp_ext-*")} == {0}
