"""What we assume of private parts of other libraries. CI runs this on the oldest and the newest versions."""

import ast
import inspect
import re
from functools import partial, reduce
from importlib import import_module
from pathlib import Path

import pytest
import torch
from accelerate.state import GradientState

import toys
from hf_ddp_ext import patches
from hf_ddp_ext.distributed import compat as c10d
from hf_ddp_ext.patching import Patcher
from hf_ddp_ext.search import compat as optuna_compat
from hf_ddp_ext.trainer.compat import contract, loaders, weight_names
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.loaders import Sharing
from hf_ddp_ext.trainer.compat.reducer import Reducer

ROWS = [patch for rows in patches.PATCHES.values() for patch in rows]


def noting(called, name, original, *args, **kwargs):
    called.append(name)
    return original(*args, **kwargs)


@pytest.mark.parametrize("name", sorted({patch.function for patch in ROWS}))
def test_each_row_of_the_patch_table_names_one_function(name):
    module, *path = name.split(".")
    package = Path(patches.__file__).parent
    files = [file for file in package.rglob(f"{module}.py") if path[0] in file.read_text(encoding="utf-8")]
    files = [file.relative_to(package.parent).with_suffix("") for file in files]
    found = [
        reduce(lambda owner, part: getattr(owner, part, None), path, import_module(".".join(file.parts)))
        for file in files
    ]
    assert len({each for each in found if each is not None}) == 1


def test_everything_we_need_is_there():
    import_module("datasets.iterable_dataset")
    assert contract.problems(*contract.Feature) == []


def test_each_private_attribute_whose_loss_would_be_silent_is_in_the_contract():
    """Those are the ones that are set, or read with a default. Those of torch's reducer and DeepSpeed have labs."""
    silent = set()
    for module in (internals, loaders, weight_names):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if (
                isinstance(node, ast.Attribute)
                and isinstance(node.ctx, ast.Store)
                and ast.unparse(node.value) != "self"
            ):
                silent.add(node.attr)
            elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("getattr", "hasattr", ".pop", ".get")):
                silent.update(each.value for each in node.args if isinstance(each, ast.Constant))
    needs = [need for needs in contract.NEEDS.values() for need in needs if isinstance(need, contract.Attributes)]
    listed = {name for need in needs for name in need.names.split()}
    assert {name for name in silent if re.match("_[a-z]", str(name))} - listed == set()


def test_stock_trainer_calls_the_hooked_methods_in_this_order(ranks):
    names = ["_hp_search_setup", "_inner_training_loop", "get_train_dataloader", "_get_train_sampler"]
    names += ["set_initial_training_values", "get_batch_samples", "_get_num_items_in_batch", "training_step"]
    names += ["_maybe_log_save_evaluate", "_evaluate", "evaluate", "evaluation_loop", "prediction_step", "log"]
    names += ["_report_to_hp_search", "_determine_best_metric", "_save_checkpoint", "save_model", "_save"]
    names += ["_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state", "_load_best_model"]
    private = {patch.target.partition(".")[2] for patch in ROWS if patch.target.lower().startswith("trainer._")}
    others = {"__init__", "_load_from_checkpoint", "_load_rng_state", "_push_from_checkpoint", "_get_output_dir"}
    assert private == {name for name in names if name.startswith("_")} | others

    def body(rank):
        called, stock = [], toys.trainer(stock=True, **toys.KEEPING_BEST)
        with Patcher() as hooks:
            for name in names:
                hooks.set(stock, name, partial(noting, called, name, getattr(stock, name)))
            stock.train()
        assert not set(names) & set(vars(stock))
        return list(dict.fromkeys(called))

    assert ranks.agreed(body, 1) == names


def test_the_plan_has_epochs_first_and_steps_last(ranks):
    def body(rank):
        stock, plans = toys.trainer(stock=True, max_steps=-1, num_train_epochs=3, gradient_accumulation_steps=2), []
        with Patcher() as hooks:
            plan = stock.set_initial_training_values
            hooks.set(stock, "set_initial_training_values", lambda *a: plans.append(plan(*a)) or plans[0])
            stock.train()
        return plans[0]

    plan = internals.TrainingPlan(*ranks.agreed(body, 1))
    assert (plan.epochs, plan.steps_per_epoch, plan.batches_per_epoch, plan.max_steps) == (3, 5, 10, 15)


def test_accelerates_loaders_are_recognised(ranks):
    def body(rank):
        stream = toys.Stream(toys.points(9))
        made = [
            toys.trainer(stock=True, **given).get_train_dataloader()
            for given in ({}, {"train": stream}, {"train": stream, "accelerator_config": {"dispatch_batches": False}})
        ]
        assert loaders.sampler_of(made[0]).initial_seed == 42
        return [
            (loaders.sharing(each), loaders.length_is_exact(each), len(list(loaders.whole(each, 2)))) for each in made
        ]

    assert ranks.agreed(body) == [
        (Sharing.SPLIT, True, 10),
        (Sharing.DISPATCHED, False, 3),
        (Sharing.STRIDED, False, 3),
    ]


def test_a_copied_loader_leaves_the_original_alone(ranks):
    def body(rank):
        prepared = toys.trainer(stock=True).get_train_dataloader()
        own, inner = loaders.private_copy(prepared)
        loaders.replace_index_sampler(inner, lambda sampler: [[0, 1]])
        return [batch["row"].tolist() for batch in own], len(list(prepared))

    assert ranks.agreed(body) == ([[0, 1]], 5)


def test_gather_for_metrics_keeps_the_rows_that_it_is_told_of(ranks):
    def body(rank):
        accelerator = toys.trainer(stock=True).accelerator
        with loaders.GatherState(end_of_dataloader=True, remainder=3).active():
            kept = accelerator.gather_for_metrics(torch.arange(2) + 2 * rank).tolist()
        return kept, GradientState().in_dataloader

    assert ranks.agreed(body) == ([0, 1, 2], False)


@pytest.mark.parametrize("finds_unused", [False, True])
def test_a_silenced_wrapper_starts_no_collective_and_its_reducer_takes_finished_gradients(ranks, finds_unused):
    def body(rank):
        toys.arguments()
        model = toys.Regressor(norm=True)
        wrapper = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=finds_unused)
        reducer, before = Reducer(wrapper), c10d.collectives_started(2)
        with Patcher() as patcher:
            reducer.silence_forward(patcher)
            for _ in range(1 + 2 * rank):
                loss = wrapper(**toys.collate(toys.points(4)))["loss"]
                assert reducer.requests and reducer.can_follow([loss])
                loss.backward()
        assert c10d.collectives_started(2) == before > 0
        one_pass = model.last.bias.grad.item() / (1 + 2 * rank)
        for _ in range(2):
            reducer.reduce_finished_gradients()
            reducer.rebuild_buckets()
        assert reducer.can_follow([model.last.bias.sum()]) == finds_unused
        assert not reducer.can_follow([torch.utils.checkpoint.checkpoint(torch.sin, loss, use_reentrant=True)])
        return model.last.bias.grad.item() / one_pass

    assert ranks.run(body) == toys.close_to([2, 2])


def test_the_cached_rank_follows_and_a_refused_collective_never_starts(ranks):
    def body(rank):
        stock = toys.trainer(stock=True)
        before = c10d.collectives_started(2)
        with pytest.raises(c10d.CollectiveRefused), c10d.refusing_collectives():
            torch.distributed.all_reduce(torch.ones(1))
        optuna_compat.tell_accelerate(0, 1)
        sizes = stock.args.world_size, stock.accelerator.num_processes, stock.args.process_index
        return c10d.collectives_started(2) - before, c10d.default_timeout(), sizes

    assert ranks.agreed(body) == (0, 1800, (1, 1, 0))


def test_trainers_private_state(ranks):
    def body(rank):
        stock = toys.trainer(toys.language_model(), stock=True, train=toys.sentences(24, 0, "tokens"))
        batch = toys.collate([{"input_ids": [1, 2, 3], "labels": [1, -100, 3]}])
        assert internals.count_items(stock, batch) == 2 - internals.loss_shifts_labels(stock)
        internals.set_train_batch_size(stock, 3)
        assert len(stock.get_train_dataloader()) == 8
        stock.train()
        assert internals.stretch_schedule(stock, 12) and stock.lr_scheduler.get_last_lr() == toys.close_to(
            [toys.LR / 2] * 2
        )
        stock.control.should_save = True
        internals.log_save_evaluate(stock, None, None, torch.zeros(()))
        drawn, saved = torch.rand(1), toys.weights(stock.model)
        internals.release_model(stock)
        assert stock.model is stock.optimizer is None
        internals.adopt_model(stock, toys.language_model())
        internals.load_weights(stock, checkpoint := f"{internals.run_dir(stock, None)}/checkpoint-6")
        internals.random_state_loader(stock)(checkpoint)
        return toys.weights(stock.model) == saved, torch.equal(torch.rand(1), drawn)

    assert ranks.agreed(body, 1) == (True, True)


def test_optunas_private_state(tmp_path):
    import optuna

    for storage, file in ((None, None), (f"sqlite:///{tmp_path}/s.db", tmp_path / "s.db"), ("sqlite://", None)):
        study = optuna.create_study(storage=storage, sampler=optuna.samplers.GridSampler({"x": [1]}))
        assert optuna_compat.file_of(study) == file and optuna_compat.is_in_memory(study) == (file is None)
        trial = study.ask()
        assert trial.suggest_int("x", 1, 1)
        optuna_compat.set_attrs(study, trial, {"user": 1}, {"system": 2})
        optuna_compat.set_study_attr(study, "study", 3)
        optuna_compat.mark_failed(study, optuna_compat.frozen(study, trial))
        (copied,) = optuna_compat.StudyCopy.of(study).open().trials
        assert (copied.user_attrs["user"], copied.system_attrs["system"], copied.state.name) == (1, 2, "FAIL")
        assert optuna_compat.study_attrs(study)["study"] == 3 and optuna_compat.left_in_grid(study) == 0
