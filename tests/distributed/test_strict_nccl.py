"""The stand-in for NCCL catches what it claims to, and the package keeps NCCL's rules on it."""

import os
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

import strict_nccl
import toys
from harness import Hung, wait_for


@pytest.fixture
def strict(ranks):
    ranks.use("strict")
    return ranks


def bare_group(rank, timeout=60, store_timeout=60):
    """The backend by itself, without the package."""
    del os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank == 0, timedelta(seconds=60))
    store.set_timeout(timedelta(seconds=store_timeout))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=timeout))


@pytest.mark.parametrize(
    "second",
    [
        lambda: dist.broadcast(torch.ones(2), 0),
        lambda: dist.all_reduce(torch.ones(3)),
        lambda: dist.all_reduce(torch.ones(2, dtype=torch.int32)),
    ],
    ids=["kind", "size", "type"],
)
def test_it_catches_collectives_that_do_not_match(strict, second):
    def body(rank):
        bare_group(rank)
        second() if rank else dist.all_reduce(torch.ones(2))

    assert strict.launch(body).codes == [strict_nccl.MISMATCH_EXIT_CODE] * 2


def test_it_connects_with_the_stores_timeout(strict):
    def body(rank):
        bare_group(rank, store_timeout=1)
        if rank == 0:
            return wait_for(Path("gave up").exists)
        with pytest.raises(dist.DistError):
            dist.all_reduce(torch.ones(1))
        return Path("gave up").touch()

    strict.run(body)


def test_a_dead_peer_frees_nobody_until_the_watchdog_ends_the_process(strict):
    def body(rank):
        bare_group(rank, timeout=2)
        dist.barrier()
        os._exit(0) if rank else dist.barrier()

    assert strict.launch(body).codes == [strict_nccl.WATCHDOG_EXIT_CODE, 0]


def test_abort_frees_only_its_own_rank_and_leaves_rubbish(strict):
    def body(rank):
        bare_group(rank)
        dist.barrier()
        if rank == 1:
            wait_for(Path("aborted").exists)
            work = dist.all_reduce(torch.ones(2), async_op=True)
            time.sleep(1)
            Path("looked").touch()
            return work.is_completed()
        work = dist.all_reduce(values := torch.ones(2), async_op=True)
        dist.group.WORLD.abort()
        work.wait()
        Path("aborted").touch()
        wait_for(Path("looked").exists)
        return bool(values.isnan().all())

    assert strict.run(body) == [True, False]


def test_its_shutdown_is_collective(strict):
    def body(rank):
        bare_group(rank)
        dist.barrier()
        time.sleep(60) if rank else (dist.destroy_process_group(), Path("closed").touch())

    with pytest.raises(Hung):
        strict.launch(body, deadline=3)
    assert not (strict.folder / "closed").exists()


def test_a_late_rank_0_does_not_outlast_the_stores_timeout(strict):
    def body(rank):
        toys.arguments(ddp_timeout=900)
        dist.barrier()
        return dist.distributed_c10d._get_default_store().timeout.total_seconds()

    assert strict.agreed(body) >= 900


def test_a_rank_exits_although_its_peer_will_never_shut_down(strict):
    def body(rank):
        from hf_ddp_ext.distributed import group

        group._SHUTDOWN_LIMIT_S = 1
        toys.trainer().train()
        if rank == 1:
            os._exit(0)

    assert strict.launch(body, deadline=30).codes == [0, 0]


def test_a_collective_outside_any_call_ends_in_a_report_at_ddp_timeout(strict):
    def body(rank):
        toys.trainer().train()
        dist.group.WORLD.options._timeout = timedelta(seconds=2)
        time.sleep(60) if rank else dist.barrier()

    outcome = strict.launch(body, deadline=30)
    assert outcome.codes == [1, 1] and "outlasted ddp_timeout" in outcome.output


class DeviceReads(TorchFunctionMode):
    """Counts reads of what would be on the GPU: all that comes from the model, or was sent to the trainer's device."""

    def __init__(self, model, device):
        super().__init__()
        self.device = device
        self.on_device = {id(each): each for each in (*model.parameters(), *model.buffers())}
        self.reads = self.moves_to_host = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        given = torch.utils._pytree.tree_leaves([args, kwargs])
        from_device = any(id(each) in self.on_device for each in given)
        self.reads += from_device and name in ("item", "tolist", "__bool__", "__int__", "__float__", "numpy", "cpu")
        self.moves_to_host += from_device and name in ("numpy", "cpu")
        if name != "cpu" and (from_device or any(each is self.device for each in given)):
            self.on_device |= {
                id(each): each for each in torch.utils._pytree.tree_leaves(result) if torch.is_tensor(each)
            }
        return result


@pytest.mark.parametrize("labels", ["tokens", None])
def test_a_healthy_step_reads_the_device_no_more_often_than_stocks(strict, labels):
    def body(rank, stock):
        toys.arguments()  # starts the group, for stock too
        model = toys.language_model() if labels else toys.Regressor(norm=True)
        counts = []
        spy = toys.On(step_begin=lambda *_: counts.append((counter.reads, counter.moves_to_host)))
        rows = toys.sentences(96, 0, labels) if labels else toys.points(96)
        trainer = toys.trainer(model, stock=stock, callbacks=[spy], train=rows, gradient_accumulation_steps=2)
        counter = DeviceReads(model, trainer.args.device)
        with counter:
            trainer.train()
        return [late - early for early, late in zip(counts[1], counts[5], strict=True)]

    (reads, moves), (stock_reads, stock_moves) = (strict.agreed(lambda rank, s=s: body(rank, s)) for s in (False, True))
    assert 0 < reads <= stock_reads and moves <= stock_moves
