"""These need CUDA. The search tests run on NCCL through the `each_backend` fixture."""

import pytest
import torch
import torch.distributed as dist

import toys
from toys import SGD, Regressor, close_to, global_batches, points, reference, trainer, weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("cards", "backend"), [("0", "gloo"), pytest.param("0,1", "nccl", marks=pytest.mark.gpu(cards=2))]
)
def test_uneven_shards_on_gpus(ranks, cards, backend):
    shards = [points(18), points(5, 100)]

    def body(rank):
        trained = trainer(
            cls=toys.with_loader(toys.loader(shards[rank])), max_steps=5, use_cpu=False, ddp_bucket_cap_mb=0, **SGD
        )
        trained.train()
        return dist.get_backend(), trained.args.device.type, weights(trained.model), trained.evaluate()["eval_loss"]

    expected = reference(Regressor(), global_batches(shards, 4))[0]
    assert ranks.agreed(body, env={"CUDA_VISIBLE_DEVICES": cards})[:3] == (backend, "cuda", close_to(expected, 1e-4))


def test_a_real_out_of_memory_error_is_mended(ranks):
    def body(rank, limited):
        def hungry(hidden, row):
            torch.empty(len(row), 128 << 20, dtype=torch.uint8, device="cuda")

        trained = trainer(
            Regressor(spy=hungry), use_cpu=False, auto_find_batch_size=True, per_device_train_batch_size=8, **SGD
        )
        if limited and rank == 1:
            torch.cuda.set_per_process_memory_fraction((700 << 20) / torch.cuda.get_device_properties().total_memory)
        trained.train()
        return weights(trained.model)

    expected = ranks.agreed(lambda rank: body(rank, False))
    assert ranks.agreed(lambda rank: body(rank, True)) == close_to(expected, 1e-4)
    assert "Rank 1 ran out of memory" in ranks.output
