"""Where a job listens, and what it does with values that others have put in its store."""

import os
import pickle
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import pytest

import hf_ddp_ext
import toys
from commands import HF_DDP, succeed
from harness import free_port
from hf_ddp_ext.distributed import codec, store
from hf_ddp_ext.errors import JoinError
from hf_ddp_ext.monitor import job as jobs
from hf_ddp_ext.monitor.report import FILE_NAME, Report

LOOK = """
import psutil, torch.distributed as dist
dist.init_process_group("gloo")
family = [psutil.Process(), psutil.Process().parent()]
found = {each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"}
dist.barrier()
dist.destroy_process_group()
assert found == {"127.0.0.1"}, found
"""


class Marker:
    """Unpickling it makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


class MarkerType(dict):
    pass


def test_ranks_on_one_host_listen_on_loopback_only(ranks):
    def body(rank):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
        toys.trainer().train()
        return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}

    assert ranks.agreed(body) == {"127.0.0.1"}


@pytest.mark.slow
def test_the_launcher_of_one_host_listens_on_loopback_only(tmp_path):
    (tmp_path / "look.py").write_text(LOOK)
    flags = ["--nproc-per-node=1", "--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"]
    succeed([*HF_DDP, "launch", *flags, "look.py"], tmp_path, {"GLOO_SOCKET_IFNAME": None})


@pytest.mark.parametrize("secret", [b"", b"of the job"])
def test_only_a_value_that_was_written_under_its_key_and_secret_is_read(secret, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server = store.serve(free_port())
    keys = store.Store(server, "job/", secret)
    replace(keys, secret=b"another").set("wrong secret", Marker())
    replace(keys, secret=b"of the job").set("elsewhere", Marker())
    keys.set("whole", "value")
    forged = [server.get("job/wrong secret"), server.get("job/elsewhere"), server.get("job/whole")[:-1]]
    forged += [pickle.dumps(Marker()), codec.dumps(Marker()), codec.dumps(MarkerType())]
    for data in [*forged, b"\xff", b"?", b"{}", b"parts:3", b"parts:x"]:
        for read in (keys.peek, keys.take, keys.add, lambda key: keys.claim(key, 1)):
            server.set("job/wrong secret", data)
            with pytest.raises(store.ForeignValue, match="job/wrong secret"):
                read("wrong secret")
    assert not Path("unpickled").exists()
    keys.set("long", long := "x" * (9 << 20))
    assert keys.peek("whole") == "value" and keys.take("long") == long


def test_json_of_another_shape_is_refused():
    keys = store.Store(store.MemoryStore())
    report = asdict(Report("hang", "cause", "remedy"))
    for value in ([], {}, report | {"more": 1}, report | {"details": [1]}, report | {"rank": "1"}):
        keys.set("report", value)
        with pytest.raises(store.ForeignValue):
            keys.peek("report", Report)
    assert keys.claim("report", report, Report) == report


def plant(key, data):
    """Write as another program would: over a connection of its own to the job's port."""
    toys.fire()
    store.connect("127.0.0.1", int(os.environ["MASTER_PORT"]), 10).set(key, data)


def pickled_request(job, search):
    plant(f"{search.prefix}request/{search.add('tickets')}", codec.dumps(pickle.dumps(Marker())))


def signed_without_the_secret(job, search):
    toys.fire()
    replace(search, secret=b"a guess").set(f"request/{search.add('tickets')}", pickle.dumps(Marker()))


def garbage_in_a_counter(job, search):
    plant(f"{job.store.prefix}alarms", b"garbage")


def report_of_another_shape(job, search):
    toys.fire()
    job.store.set("fatal", {"kind": 1})
    job.store.add("alarms")


@pytest.mark.parametrize(
    "fault", [pickled_request, signed_without_the_secret, garbage_in_a_counter, report_of_another_shape]
)
def test_a_foreign_value_ends_a_search_that_catches_everything(ranks, fault):
    def body(rank):
        def objective(trial):
            job = jobs.current()
            job.configure("out", 60)
            job.group.barrier("the fault")
            if rank == 1:
                fault(job, trial.client._store)
            time.sleep(60)

        hf_ddp_ext.optimize(objective, n_trials=2, catch=(Exception,))

    outcome = ranks.launch(body, 3, deadline=50, agent=fault is signed_without_the_secret)
    assert toys.fired_at(ranks.folder) and all(outcome.codes) and not (ranks.folder / "unpickled").exists()
    assert outcome.output.count("why the job ended") == 1 and "Traceback" not in outcome.output, outcome.output
    assert "no rank of this job wrote" in (ranks.folder / "out" / FILE_NAME).read_text()


def test_a_foreign_value_ends_the_start_on_all_ranks(ranks):
    def body(rank):
        if rank == 1:
            plant("hf_ddp_ext/start/1/join/member/1", codec.dumps(Marker()))
        with pytest.raises(JoinError, match=r"no rank of this job wrote.*master port of its own"):
            toys.arguments()

    ranks.run(body)
    assert not (ranks.folder / "unpickled").exists()
