"""Real ranks over real gloo, forked from a server that has done the imports."""

import atexit
import contextlib
import inspect
import itertools
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import cloudpickle
import psutil
import torch

from hf_ddp_ext.cli.self_test import ONE_CARD_NCCL, QUICK_LOOKUPS

LEAK_EXIT_CODE = 99
os.environ.update(QUICK_LOOKUPS)
_context = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
if sys.platform == "linux":
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    _context.set_forkserver_preload(["preload"])


# start() polls every thread's children. Of two threads that read one exit status at once, the second records 255.
_polling = threading.Lock()
_ports = itertools.count(os.getpid() * 211)


def free_port():
    """One below the range that the system hands out, where a connection of another test could take it meanwhile."""
    for number in _ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port := 10000 + number % 10000))
            return port


class Hung(AssertionError):
    """The deadline passed, as opposed to a crash."""


@dataclass
class Outcome:
    codes: list
    results: list
    output: str
    ended: float


def leaks():
    """What a rank has left behind, now that its calls have returned."""
    lasting = ("hf_ddp_ext-heartbeat", "hf_ddp_ext-watchdog", "hf_ddp_ext-cancel", "hf_ddp_ext-bounded")
    names = [each.name for each in threading.enumerate() if each.name.startswith("hf_ddp_ext")]
    found = [f"the thread {name}" for name in names if name not in lasting]
    found += ["a patch of torch.autograd.backward"] * (not inspect.isfunction(torch.autograd.backward))
    handler = signal.getsignal(signal.SIGTERM)
    return found + ["our SIGTERM handler"] * str(getattr(handler, "__module__", "")).startswith("hf_ddp_ext")


def _check_for_leaks():
    deadline = time.monotonic() + 2
    while leaks() and time.monotonic() < deadline:
        time.sleep(0.02)
    for leak in leaks():
        print(f"LeakError: this rank has left {leak}")
    return LEAK_EXIT_CODE if leaks() else 0


def _rank_main(payload, rank, folder, log, env):
    atexit._clear()
    os.chdir(folder)
    os.environ.update(env)
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if sys.platform == "linux":
        multiprocessing.set_start_method("fork", force=True)  # for data-loader workers, as in a script
    if env.get("TEST_BACKEND") == "strict":
        import strict_nccl

        strict_nccl.install()
    code = 0
    try:
        Path(f"{log}.{rank}").write_bytes(cloudpickle.dumps(cloudpickle.loads(payload)(rank)))
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException as error:
        # What the interpreter does at the end of a script, and multiprocessing does not.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.last_value, code = error, 1
    if code == 0:
        code = _check_for_leaks()
    atexit._run_exitfuncs()
    sys.exit(code)


def _exit_codes(processes):
    with _polling:
        return [process.exitcode for process in processes]


class Ranks:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.env = {}
        self._launches = 0

    def use(self, backend):
        """ "gloo", "strict" for the stand-in of NCCL, or "nccl". With too few cards, ranks pose as separate hosts."""
        self.env["TEST_BACKEND"] = backend
        if backend == "nccl":
            self.env["TEST_ON_GPU"] = "1"

    def launch(self, body, count=2, deadline=90, env=None, agent=False, meanwhile=None):
        """Call `body(rank)` in `count` processes, in this folder. A count of 1 is plain Python, with no launcher.

        With `agent`, this process does what torchrun's agent does: it serves the store, and sends SIGTERM to all
        when one fails. Without it, rank 0 serves the store and nobody cleans up.
        """
        self._launches += 1
        log, port = self.folder / f"launch-{self._launches}.log", free_port()
        log.touch()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
        shared |= {"LOCAL_WORLD_SIZE": str(count)}
        server = None
        if agent:
            from hf_ddp_ext.distributed.store import serve

            server, shared["TORCHELASTIC_USE_AGENT_STORE"] = serve(port), "True"
        processes = []
        for rank in range(count):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {}
            if self.env.get("TEST_BACKEND") == "nccl" and count > torch.cuda.device_count():
                own |= ONE_CARD_NCCL | {"NCCL_HOSTID": f"rank{rank}"}
            own |= self.env | (env(rank) if callable(env) else env or {})
            processes.append(
                _context.Process(target=_rank_main, args=(cloudpickle.dumps(body), rank, self.folder, log, own))
            )
            with _polling:
                processes[-1].start()
        try:
            limit, warned = time.monotonic() + deadline, False
            if meanwhile:
                meanwhile(processes)
            while None in (codes := _exit_codes(processes)):
                if time.monotonic() > limit:
                    raise Hung(f"still running after {deadline} s:\n{log.read_text()[-6000:]}")
                if agent and not warned and any(codes):
                    warned = True
                    for process in processes:
                        process.terminate()
                time.sleep(0.02)
        finally:
            del server
            with _polling:
                for process in processes:
                    if process.is_alive():
                        kill_tree(process.pid)
                    process.join()
        paths = [Path(f"{log}.{rank}") for rank in range(count)]
        results = [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
        return Outcome(_exit_codes(processes), results, log.read_text(errors="replace"), time.time())

    def run(self, body, count=2, **options):
        """Each rank's result, from a job that must succeed. Its output is left in `self.output`."""
        outcome = self.launch(body, count, **options)
        self.output = outcome.output
        assert outcome.codes == [0] * count, f"exit codes {outcome.codes}:\n{outcome.output[-8000:]}"
        return outcome.results

    def agreed(self, body, count=2, **options):
        """The result, which must be the same on all ranks."""
        first, *others = self.run(body, count, **options)
        assert all(other == first for other in others), f"ranks disagree: {[first, *others]}"
        return first


def kill_tree(pid):
    try:
        family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for process in family:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue


def wait_for(condition, seconds=60):
    limit = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > limit:
            raise Hung(f"{condition} did not come true in {seconds} s")
        time.sleep(0.01)
