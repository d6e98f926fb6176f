"""A backend that moves CPU tensors over gloo but keeps NCCL's rules, so that NCCL's branches run without a GPU.

- It connects in its first collective, by a read from the store that has the store's timeout.
- Collectives are matched by order alone. Where NCCL would hang on a different kind, size or type, the process ends.
- A dead peer frees nobody. abort() frees only its own rank, and leaves rubbish in the tensors.
- A wait shows no torch.distributed frame on the stack, as when the host blocks on a queued kernel.
- Shutdown is collective. At the timeout a watchdog ends the process, unless TORCH_NCCL_ASYNC_ERROR_HANDLING is 0.
"""

import contextlib
import ctypes
import os
import queue
import sys
import threading
import time
import zlib
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from hf_ddp_ext.distributed import compat

NAME = "strictnccl"
MISMATCH_EXIT_CODE, WATCHDOG_EXIT_CODE = 70, 71


def install():
    """From now on, a process group that would use gloo uses this backend."""
    dist.Backend.register_backend(NAME, StrictNCCL, devices=["cpu"])
    compat.let_nccl_be_aborted()  # as the package does when it chooses NCCL itself
    stock = dist.init_process_group
    dist.init_process_group = lambda backend, **options: stock(NAME, **options)


class Work(dist.Work):
    def __init__(self, outputs):
        super().__init__()
        self.outputs, self.done, self.future = outputs, threading.Event(), torch.futures.Future()

    def finish(self):
        self.done.set()
        self.future.set_result(self.outputs)

    def is_completed(self):
        return self.done.is_set()

    def wait(self, timeout=None):
        return self.done.wait()

    def get_future(self):
        return self.future


class Aborted(Exception):
    pass


class StrictNCCL(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.store, self.options, self.gloo = store, SimpleNamespace(_timeout=timeout), None
        self.queue, self.aborted, self.started, self.error = queue.SimpleQueue(), threading.Event(), 0, "SUCCESS"
        self.ends_process = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING") != "0"
        self.recent = []

    def getBackendName(self):
        return NAME

    def _get_sequence_number_for_group(self):
        return self.started

    def get_error(self):
        return SimpleNamespace(name=self.error)

    def abort(self):
        self.aborted.set()
        self.queue.put(None)

    def shutdown(self):
        if self.gloo and not self.aborted.is_set():
            self._start("shutdown", [], [], lambda gloo: gloo.barrier()).wait()
        self.queue.put(None)

    def _connect(self):
        if self.rank() == 0:
            self.store.set("unique id", "1")
        self.store.get("unique id")
        self.gloo = dist.ProcessGroupGloo(self.store, self.rank(), self.size(), timedelta(days=1))
        threading.Thread(target=self._run_queue, daemon=True).start()

    def _start(self, kind, inputs, outputs, run):
        if self.aborted.is_set():
            raise dist.DistBackendError("NCCL communicator was aborted")
        if self.gloo is None:
            self._connect()
        self.started += 1
        work = Work(outputs)
        self.recent = [*self.recent[-50:], work]  # C++ callers hold no reference to the Python object
        self.queue.put((f"{kind} {[(each.numel(), each.dtype) for each in inputs]}", run, work))
        return work

    def _run_queue(self):
        while item := self.queue.get():
            self._run(*item)
        while not self.queue.empty():
            if item := self.queue.get():
                self._run(*item)
        if self.aborted.is_set():  # closing its sockets would free the peers
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.gloo))
        self.gloo = None

    def _run(self, what, run, work):
        try:
            own, seen = torch.tensor([zlib.crc32(what.encode())]), torch.zeros(self.size(), 1, dtype=torch.long)
            self._wait(lambda: self.gloo.allgather([list(seen)], [own]))
            if not seen.eq(own).all():
                print(
                    f"strict NCCL: rank {self.rank()} is in {what}, and some peer is not", file=sys.stderr, flush=True
                )
                os._exit(MISMATCH_EXIT_CODE)
            self._wait(lambda: run(self.gloo))
        except Aborted:
            for tensor in work.outputs:
                tensor.detach().fill_(float("nan") if tensor.is_floating_point() else 1)
        work.finish()

    def _wait(self, start):
        deadline = time.monotonic() + self.options._timeout.total_seconds()
        work = None if self.aborted.is_set() else start()
        while not self.aborted.is_set():
            with contextlib.suppress(RuntimeError):  # a timeout of this slice, or a peer that has gone
                if work.wait(timedelta(milliseconds=20)):
                    return
            time.sleep(0.002)
            if time.monotonic() > deadline:
                self.error = "TIMEOUT"
                if self.ends_process:
                    print("strict NCCL: the watchdog caught a collective timeout", file=sys.stderr, flush=True)
                    os._exit(WATCHDOG_EXIT_CODE)
        raise Aborted

    def allreduce(self, tensors, opts=None):
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(opts, "reduceOp", options.reduceOp)
        return self._start("all_reduce", tensors, tensors, lambda gloo: gloo.allreduce(tensors, options))

    def broadcast(self, tensors, opts):
        root = opts.rootRank
        outputs = [] if root == self.rank() else tensors
        return self._start(f"broadcast from {root}", tensors, outputs, lambda gloo: gloo.broadcast(tensors[0], root))

    def allgather(self, outputs, inputs, opts=None):
        return self._start("all_gather", inputs, outputs[0], lambda gloo: gloo.allgather(outputs, inputs))

    def all_gather_single(self, output, tensor, opts=None):
        parts = [list(output.view(self.size(), *tensor.shape))]
        return self._start("all_gather", [tensor], [output], lambda gloo: gloo.allgather(parts, [tensor]))

    _allgather_base = all_gather_single

    def barrier(self, opts=None):
        return self.allreduce([torch.zeros(1)])
