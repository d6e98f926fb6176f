"""These need CUDA, and have no stand-in. Many other tests run on NCCL too, through the `each_backend` fixture."""

import warnings

import pytest
import torch
import torch.distributed as dist

import toys
from toys import SGD, Regressor, close_to, global_batches, points, reference, trainer, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_uneven_shards_on_gpus(ranks, backend):
    """Ranks that share a card get gloo."""
    ranks.use(backend)
    shards = [points(18), points(5, 100)]

    def body(rank):
        trained = trainer(
            cls=toys.with_loader(toys.loader(shards[rank])), max_steps=5, use_cpu=False, ddp_bucket_cap_mb=0, **SGD
        )
        trained.train()
        trained.accelerator.wait_for_everyone()
        return dist.get_backend(), trained.args.device.type, weights(trained.model), trained.evaluate()["eval_loss"]

    expected = reference(Regressor(), global_batches(shards, 4))[0]
    assert ranks.agreed(body, env={"CUDA_VISIBLE_DEVICES": "0"} if backend == "gloo" else {})[:3] == (
        backend,
        "cuda",
        close_to(expected, 1e-4),
    )


def test_a_healthy_step_on_nccl_makes_the_host_wait_no_more_often_than_stocks(ranks):
    ranks.use("nccl")

    def body(rank, stock):
        counts = []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            spy = toys.On(step_begin=lambda *_: counts.append(sum("synchroniz" in str(w.message) for w in caught)))
            rows = toys.sentences(96, 0, "tokens")
            trained = trainer(
                toys.language_model(), stock=stock, callbacks=[spy], train=rows, gradient_accumulation_steps=2
            )
            torch.cuda.set_sync_debug_mode("warn")
            trained.train()
        return counts[5] - counts[1]

    ours, stock = (ranks.run(lambda rank, stock=stock: body(rank, stock))[0] for stock in (False, True))
    print(f"Waits for the device in four steps: {ours}, and in stock {stock}")
    assert 0 < ours <= stock
