"""What we assume of private parts of transformers and accelerate. CI runs this on the oldest and newest versions."""

import pytest
import torch
from transformers import Trainer

import toys
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.trainer.compat import contract, loaders
from hf_ddp_ext.trainer.compat.loaders import Sharing


def test_everything_we_need_is_there():
    assert list(contract.problems()) == []


@pytest.mark.parametrize(
    ("name", "replacement", "expected"),
    [
        (contract.AFTER_STEP, None, "agreed decisions: Trainer._maybe_log_save_evaluate is gone"),
        (contract.REPORT_TRIAL, lambda self, metrics: None, "hyperparameter search: .* no longer takes"),
    ],
)
def test_a_change_is_reported_at_start_up_with_its_feature(ranks, name, replacement, expected):
    def body(rank):
        setattr(Trainer, name, replacement)
        with pytest.raises(contract.UnsupportedVersion, match=f"(?s){expected}.*It works with transformers 4.57"):
            toys.arguments()

    ranks.run(body, 1)


def test_stock_trainer_calls_the_hooked_methods_in_this_order(ranks):
    names = ["get_train_dataloader", "set_initial_training_values", "get_batch_samples", contract.COUNT_ITEMS]
    names += ["training_step", contract.AFTER_STEP, contract.SCHEDULED_EVALUATION, contract.REPORT_TRIAL]
    names = [
        contract.SET_UP_TRIAL,
        *names,
        contract.PICK_BEST,
        contract.SAVE_CHECKPOINT,
        *contract.CHECKPOINT_WRITERS,
        contract.LOAD_BEST,
    ]

    def body(rank):
        called, stock = [], toys.trainer(stock=True, **toys.KEEPING_BEST)
        with Patcher() as hooks:
            for name in names:
                hooks.around(stock, name, lambda original, *a, name=name, **k: called.append(name) or original(*a, **k))
            stock.train()
        assert not set(names) & set(vars(stock))
        return list(dict.fromkeys(called))

    assert ranks.agreed(body, 1) == names


def test_the_plan_has_epochs_first_and_steps_last(ranks):
    def body(rank):
        stock, plans = toys.trainer(stock=True, max_steps=-1, num_train_epochs=3, gradient_accumulation_steps=2), []
        with Patcher() as hooks:
            hooks.after(stock, "set_initial_training_values", plans.append)
            stock.train()
        return plans[0]

    plan = ranks.agreed(body, 1)
    assert (len(plan), plan[0], plan[1], plan[5], plan[6]) == (7, 3, 5, 10, 15)


def test_accelerates_loaders_are_recognised(ranks):
    def body(rank):
        stream = toys.Stream(toys.points(9))
        made = [
            toys.trainer(stock=True, **given).get_train_dataloader()
            for given in ({}, {"train": stream}, {"train": stream, "accelerator_config": {"dispatch_batches": False}})
        ]
        assert loaders.seeded_sampler(made[0]).initial_seed == 42
        return [
            (loaders.sharing(each), loaders.length_is_exact(each), len(list(loaders.whole(each, 2)))) for each in made
        ]

    assert ranks.agreed(body) == [
        (Sharing.SPLIT, True, 10),
        (Sharing.DISPATCHED, False, 3),
        (Sharing.STRIDED, False, 3),
    ]


def test_a_silenced_wrapper_starts_no_collective_and_the_cached_rank_follows(ranks):
    def body(rank):
        from hf_ddp_ext.distributed.compat import collectives_started

        stock = toys.trainer(toys.Regressor(norm=True), stock=True)
        stock.model_wrapped = stock.accelerator.prepare(stock.model)
        before = collectives_started(torch.distributed.group.WORLD)
        with Patcher() as hooks:
            inside.silence_ddp(stock, hooks)
            for _ in range(1 + 2 * rank):
                stock.model_wrapped(**toys.collate(toys.points(4)))["loss"].backward()
        inside.follow_group(0, 1)
        sizes = stock.args.world_size, stock.accelerator.num_processes, stock.args.process_index
        return collectives_started(torch.distributed.group.WORLD) - before, before > 0, sizes

    assert ranks.agreed(body) == (0, True, (1, 1, 0))
