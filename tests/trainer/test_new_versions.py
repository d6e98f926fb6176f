"""What happens when a new transformers, accelerate or TRL has changed a part that we rely on."""

import dataclasses
import functools
import inspect
import re
import sys
import textwrap
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import Trainer

import toys
from hf_ddp_ext import DDPTrainingArguments, optimize, patches
from hf_ddp_ext.errors import UnsupportedVersion
from hf_ddp_ext.patching import Patcher

SAVING = {"save_strategy": "steps", "save_steps": 2}


def since(version):
    return pytest.mark.skipif(Version(transformers.__version__) < Version(version), reason=f"new in {version}")


def rename(module_name, name):
    """Give a module a file in which the name is another."""
    module = import_module(module_name)
    path = Path("renamed.py").absolute()
    path.write_text(re.sub(rf"\b{name}\b", f"{name}_renamed", inspect.getsource(module)))
    module.__spec__.loader = SourceFileLoader(module_name, str(path))


def rewrite(pattern, new):
    """Change the code of each of Trainer's methods that matches the pattern, as a new release would."""
    for name, method in list(vars(Trainer).items()):
        if inspect.isfunction(method) and re.search(pattern, source := inspect.getsource(method)):
            defined = {}
            exec(textwrap.dedent(re.sub(pattern, new, source)), vars(transformers.trainer), defined)
            setattr(Trainer, name, defined[name])


def train(**changes):
    toys.trainer(**changes).train()


def evaluate():
    toys.trainer().evaluate()


def search():
    toys.searcher().hyperparameter_search(toys.rate_space, n_trials=1)


def train_in_a_trial():
    optimize(lambda trial: toys.trainer().train().training_loss, 1)


@pytest.mark.parametrize(
    ("module", "name", "refused", "unaffected"),
    [
        ("trainer", "current_gradient_accumulation_steps", train, evaluate),
        ("trainer", "_eval_dataloaders", evaluate, train),
        pytest.param("trainer", "loss_is_scaled_for_ga", train, evaluate, marks=since("5.19")),
        pytest.param("trainer", "_initial_global_step", train_in_a_trial, train, marks=since("5.19")),
        pytest.param(
            "trainer_jit_checkpoint",
            "jit_manager",
            functools.partial(train, enable_jit_checkpoint=True),
            train,
            marks=since("5.0"),
        ),
    ],
)
def test_a_renamed_attribute_refuses_only_the_feature_that_needs_it(ranks, module, name, refused, unaffected):
    def body(rank):
        rename(f"transformers.{module}", name)
        unaffected()
        with pytest.raises(UnsupportedVersion, match=f"no longer uses {name}\n"):
            refused()

    ranks.run(body, 1)


@pytest.mark.parametrize(
    ("name", "replacement", "refused", "unaffected", "expected"),
    [
        ("_maybe_log_save_evaluate", None, train, evaluate, "training: Trainer._maybe_log_save_evaluate is gone"),
        ("_report_to_hp_search", lambda self, metrics: None, search, train_in_a_trial, "_search: .* no longer takes"),
        ("_save_scaler", None, functools.partial(train, **SAVING), train, "checkpoints: Trainer._save_scaler is gone"),
    ],
)
def test_a_changed_method_refuses_only_the_feature_that_needs_it(
    ranks, name, replacement, refused, unaffected, expected
):
    def body(rank):
        setattr(Trainer, name, replacement)
        unaffected()
        with pytest.raises(UnsupportedVersion, match=f"(?s){expected}.*It works with transformers 4.57"):
            refused()

    ranks.run(body)


def test_trainer_trains_without_its_private_method_for_pushes(ranks):
    def body(rank):
        del Trainer._push_from_checkpoint
        trainer = toys.trainer()
        trainer.train()
        trainer.args.push_to_hub = True
        with pytest.raises(UnsupportedVersion, match="pushes to the Hub"):
            trainer.train()

    ranks.run(body, 1)


def test_groups_are_refused_if_trl_renames_its_steps_per_generation(ranks):
    def body(rank):
        kind = dataclasses.make_dataclass("GRPOConfig", [("renamed_steps", int, 2)], bases=(DDPTrainingArguments,))

        def objective(trial):
            trainer = Trainer(toys.Regressor(), toys.arguments(kind), train_dataset=toys.points(40))
            return trainer.train().training_loss

        optimize(objective, 1)
        with pytest.raises(UnsupportedVersion, match="ranks_per_trial: GRPOConfig has no steps_per_generation"):
            optimize(objective, 1, ranks_per_trial=1)

    ranks.run(body)


def test_a_private_attribute_that_is_gone_cannot_be_set():
    with Patcher() as patcher, pytest.raises(UnsupportedVersion, match=r"Trainer\._gone is gone"):
        patcher.set(Trainer, "_gone", 1)


@pytest.mark.parametrize(
    ("name", "last_step"),
    [
        ("training_step", 1),
        ("get_batch_samples", 1),
        ("get_train_dataloader", 1),
        ("_maybe_log_save_evaluate", 1),
        ("_save_checkpoint", 2),
        ("_save_rng_state", 2),
        ("_inner_training_loop", 6),
    ],
)
def test_a_hook_that_trainer_goes_past_is_an_error(ranks, name, last_step):
    def body(rank):
        Trainer.bypass = getattr(Trainer, name)
        rewrite(rf"self\.{name}\b", "self.bypass")
        trainer = toys.trainer(**SAVING)
        with pytest.raises(UnsupportedVersion, match=f"Trainer no longer calls {name}"):
            trainer.train()
        return trainer.state.global_step

    assert ranks.agreed(body, 1) == last_step


def test_a_backward_pass_that_goes_past_torchs_function_is_an_error(ranks):
    def body(rank):
        trainer = toys.trainer()
        trainer.accelerator.backward = lambda loss, backward=torch.autograd.backward, **options: backward(loss)
        with pytest.raises(UnsupportedVersion, match="no longer calls backward"):
            trainer.train()

    ranks.run(body)


def test_a_subclass_may_save_in_its_own_way(ranks):
    class WeightsOnly(Trainer):
        def _save_checkpoint(self, model, trial):
            torch.save(self.model.state_dict(), "weights.pt")

    ranks.run(lambda rank: train(cls=WeightsOnly, **SAVING), 1)
    assert (ranks.folder / "weights.pt").exists()


def test_a_new_trailing_parameter_is_passed_on(ranks):
    names = ["get_train_dataloader", "training_step", "floating_point_ops", "evaluation_loop", "_save_checkpoint"]
    names += ["_load_best_model", "_save_rng_state"]

    def body(rank):
        received = {}

        def extend(name):
            stock = getattr(Trainer, name)

            def method(self, *args, new=None, **kwargs):
                received[name] = new
                return stock(self, *args, **kwargs)

            setattr(Trainer, name, method)

        rewrite(rf"self\.({'|'.join(names)})\b", r"self.with_new('\1')")
        Trainer.with_new = lambda self, name: functools.partial(getattr(self, name), new="given")
        for name in names:
            extend(name)
        train(**toys.KEEPING_BEST)
        return received

    assert ranks.agreed(body) == dict.fromkeys(names, "given")


@pytest.mark.parametrize(("version", "lines"), [("1.99.0.dev0", 1), ("1.10.1", 0)])
def test_a_version_above_the_tested_ones_gets_one_line(ranks, version, lines):
    def body(rank):
        sys.modules["accelerate"].__version__ = version
        train(**toys.EVALUATING)

    ranks.run(body)
    assert len(re.findall(r"tested with.* accelerate up to \S+, and this is", ranks.output)) == lines


def test_every_function_that_a_search_sets_on_another_librarys_object_is_in_the_table(ranks):
    def body(rank):
        replaced, stock = set(), Patcher.set

        def noting(patcher, owner, name, value):
            if inspect.isroutine(getattr(owner if inspect.ismodule(owner) else type(owner), name, None)):
                replaced.add(name)
            stock(patcher, owner, name, value)

        Patcher.set = noting
        toys.searcher(**toys.KEEPING_BEST).hyperparameter_search(toys.rate_space, n_trials=1)
        return replaced

    replaced = ranks.run(body)[0]
    assert "will_sync_module_buffers" in replaced
    assert replaced <= {patch.target.rpartition(".")[2] for rows in patches.PATCHES.values() for patch in rows}


def test_a_loss_is_divided_once_although_accelerate_knows_of_the_accumulation(ranks):
    """transformers 5.2 to 5.4 tell it."""

    def body(rank):
        weights = []
        for told in (1, 2):
            trainer = toys.trainer(gradient_accumulation_steps=2, **toys.SGD)
            trainer.accelerator.gradient_accumulation_steps = told
            trainer.train()
            weights.append(toys.weights(trainer.model))
        return weights

    expected, got = ranks.agreed(body)
    assert got == expected


@since("5.10")
def test_an_encoder_decoder_models_first_label_counts_although_trainer_leaves_it_out(ranks):
    """transformers 5.10 to 5.14 take its loss for a causal model's."""

    def body(rank):
        weights = []
        for shifts in (False, True):
            trainer = toys.trainer(toys.translator(), train=toys.sentences(24, labels="target"), **toys.SGD)
            trainer._loss_shifts_labels = shifts
            trainer.model_accepts_loss_kwargs = True
            trainer.train()
            weights.append(toys.weights(trainer.model))
        return weights

    expected, got = ranks.agreed(body)
    assert got == expected
