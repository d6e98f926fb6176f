"""DDP's reducer works as in stock, and what it cannot do ends with the weights of one process."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import toys
from hf_ddp_ext import DDPTrainingArguments
from toys import SGD, On, Regressor, close_to, global_batches, points, reference, trainer, weights

SHARDS = [points(12), points(12, 100), points(12, 200)]


def on_shards(rank, model=None, cls=toys.Trainer, shards=SHARDS, **changes):
    own = toys.with_loader(toys.loader(shards[rank]), cls)
    return trainer(model, own, **{"max_steps": 3} | SGD | changes)


def with_and_without(ranks, body, count=3):
    ours, stock = (ranks.agreed(lambda rank, stock=stock: body(rank, stock), count) for stock in (False, True))
    assert ours == close_to(stock, 1e-6)


@pytest.mark.parametrize("way", ["replaced", "kept"])
def test_a_callback_may_replace_or_keep_gradients(ranks, way):
    def body(rank, stock):
        model, kept = Regressor(), []

        def edit(state, control):
            if way == "replaced":
                model.last.weight.grad = model.last.weight.grad.sign()
            kept.append(model.first.weight.grad)

        on_shards(rank, model, stock=stock, callbacks=[On(pre_optimizer_step=edit)]).train()
        return weights(model) + torch.cat(kept).flatten().tolist()

    with_and_without(ranks, body)


@pytest.mark.parametrize("when", ["train_begin", "step_end", "built in"])
def test_the_users_hook_changes_the_result_as_in_stock(ranks, when):
    def body(rank, stock):
        def register(state, control):
            if when == "built in":
                trained.model_wrapped._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
            elif state.global_step < 2:
                trained.model_wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)

        event = "step_end" if when == "step_end" else "train_begin"
        copies = On(train_end=lambda *_: copy.deepcopy(trained.model_wrapped))
        trained = on_shards(rank, stock=stock, callbacks=[On(**{event: register}), copies])
        trained.train()
        exact = reference(Regressor(), global_batches(SHARDS[:2], 4))[0]
        assert weights(trained.model) != close_to(exact, 1e-7), "the hook has not rounded anything"
        return weights(trained.model)

    ours, stock = (ranks.agreed(lambda rank, stock=stock: body(rank, stock)) for stock in (False, True))
    assert ours == close_to(stock, 1e-4)


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.skipif(not hasattr(DDPTrainingArguments, "ddp_static_graph"), reason="transformers 4 has no such option")
def test_a_static_graph_with_a_rank_that_runs_out(ranks, each_backend, accumulation):
    shards = [points(24), points(9, 100)]

    def body(rank):
        trained = on_shards(rank, shards=shards, ddp_static_graph=True, gradient_accumulation_steps=accumulation)
        trained.args.max_steps = 6 // accumulation
        trained.train()
        return weights(trained.model)

    assert ranks.agreed(body) == close_to(reference(Regressor(), global_batches(shards, 4 * accumulation))[0])


class Choosy(Regressor):
    """Which layers it uses differs by rank and by step."""

    def __init__(self):
        super().__init__()
        self.extras = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, labels, row):
        for layer, rows in zip(self.extras, (row % 100 == 1, row == 105, row < 0), strict=True):
            x = x + rows[:, None] * layer(x) if rows.any() else x
        return super().forward(x, labels)


@pytest.mark.parametrize("finds_unused", [False, True])
def test_a_parameter_that_no_rank_used_has_no_gradient(ranks, each_backend, finds_unused):
    def body(rank):
        model, missing = Choosy(), []
        look = On(pre_optimizer_step=lambda *_: missing.append([each.weight.grad is None for each in model.extras]))
        options = {"ddp_find_unused_parameters": finds_unused, "ddp_bucket_cap_mb": 0}
        on_shards(rank, model, callbacks=[look], **options).train()
        return weights(model), missing

    missing = [[False, True, True], [True, False, True], [True, True, True]]
    assert ranks.agreed(body, 3) == (close_to(reference(Choosy(), global_batches(SHARDS, 4))[0]), missing)


def test_a_stand_in_gives_no_gradient_and_draws_no_random_number(ranks):
    shards = [points(4), points(12, 200)]

    def body(rank):
        model, seen = Choosy(), []
        model.middle[2].p = 0.5
        note = lambda *_: seen.append((model.extras[0].weight.grad is None, torch.get_rng_state().tolist()))  # noqa: E731
        on_shards(rank, model, shards=shards, callbacks=[On(pre_optimizer_step=note)]).train()
        return seen

    idle, busy = ranks.run(body)
    assert [unused for unused, _ in idle] == [False, True, True]
    assert idle[0][1] == idle[2][1] and busy[0][1] != busy[2][1]


def test_a_second_backward_pass_on_some_ranks_only(ranks, each_backend):
    def body(rank):
        class Sometimes(toys.Trainer):
            def training_step(self, model, inputs, num_items_in_batch=None):
                loss = super().training_step(model, inputs, num_items_in_batch)
                if rank == self.state.global_step:
                    (3 * self.model.last.bias.sum()).backward()
                return loss

        trained = on_shards(rank, cls=Sometimes)
        trained.train()
        return weights(trained.model)

    model = Regressor()
    model.last.bias.register_hook(lambda gradient: gradient + 1)
    assert ranks.agreed(body, 3) == close_to(reference(model, global_batches(SHARDS, 4))[0])


@pytest.mark.parametrize("size_differs", [False, True])
def test_a_parameter_outside_the_model_is_kept_in_step_or_refused(ranks, size_differs):
    def body(rank):
        model, scale = Regressor(), nn.Parameter(torch.full([1 + rank * size_differs], 1.0 + rank))

        class Scaled(toys.Trainer):
            def compute_loss(self, model, inputs, **unused):
                return model(**inputs)["loss"] * scale.mean()

        optimizer = torch.optim.SGD([*model.parameters(), scale], toys.LR)
        trained = on_shards(rank, model, Scaled, options={"optimizers": (optimizer, None)})
        trained.create_optimizer()
        trained.model.zero_grad = optimizer.zero_grad
        if size_differs:
            with pytest.raises(ValueError, match="not in the model"):
                trained.train()
            return None
        trained.train()
        return scale.item() < 1, scale.item(), weights(model)

    result = ranks.agreed(body, 3)
    assert size_differs or result[0]


def test_regional_compilation(ranks):
    class Deep(Regressor):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(2))

        def forward(self, x, labels, row):
            return super().forward(self.blocks[1](self.blocks[0](x)), labels)

    def body(rank):
        os.environ["ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"] = "true"
        trained = on_shards(rank, Deep(), torch_compile=True, torch_compile_backend="eager")
        trained.train()
        return weights(trained.model)

    assert ranks.agreed(body) == close_to(reference(Deep(), global_batches(SHARDS[:2], 4))[0])
