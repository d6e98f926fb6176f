"""Real FSDP2 and real DeepSpeed, over gloo and on GPUs over NCCL."""

import gc
import json
import os
import signal
import time
import weakref
from functools import partial

import optuna
import pytest
import torch
from safetensors.torch import load_file

import damage
import lab
import memory
import sharding
import sweeps
import toys
from hf_ddp_ext import PruningCallback, optimize
from toys import KEEPING_BEST, SGD, close_to, collate, sentences

HELD_OUT = sentences(7, 500, "tokens")


@pytest.fixture(autouse=True, params=["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def backend(request, ranks, strategy):
    lab.need_modules("peft", *["deepspeed"] * strategy.startswith("zero"))
    ranks.use(request.param)


def each(*strategies):
    return pytest.mark.parametrize("strategy", strategies or sharding.STRATEGIES)


def model(lora=False):
    import peft

    base = toys.language_model()
    return peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])) if lora else base


def build(strategy, given, **changes):
    defaults = {"train": sentences(48, 0, "tokens"), "evaluation": HELD_OUT, "label_names": ["labels"]}
    return toys.trainer(given, **defaults | sharding.settings(strategy) | changes)


def loss_of(trained):
    return trained(**collate(HELD_OUT)).loss.item()


@each()
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.long_cases("zero1")
def test_uneven_and_unlabelled_shards_match_one_process(ranks, strategy, lora):
    masked = [row | {"labels": [-100] * len(row["labels"])} for row in sentences(2, 90, "tokens")]
    shards = [masked + sentences(3, 50, "tokens"), sentences(11, 0, "tokens"), []]

    def body(rank):
        settings = SGD | {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        trained = build(strategy, model(lora), train=toys.Stream(shards[rank]), ddp_presharded_data=True, **settings)
        trained.train()
        output = trained.predict(HELD_OUT)
        return output.metrics["test_loss"], len(output.label_ids)

    toys.reference(expected := model(lora), toys.global_batches(shards, 4))
    assert ranks.agreed(body, 3) == (close_to(loss_of(expected), 1e-4), 7)


@each("fsdp2", "fsdp2 in parts", "zero1", "zero2", "zero3")
@pytest.mark.parametrize(("count", "size", "lora"), [(2, 2, True), (4, 2, False)])
@pytest.mark.long_cases("zero[12]")
def test_a_search_survives_failures_and_saves_the_best_model_whole(ranks, strategy, count, size, lora):
    def body(rank):
        trials, alive = [], []

        def model_init(trial):
            gc.collect()
            assert not any(each() for each in alive[1:]), "an earlier trial's model is still in memory"
            trials.append(trial and trial.number)
            alive.append(weakref.ref(built := model(lora)))
            return built

        def fail(state, control):
            if trainer.args.process_index == 1 and state.global_step == 1 and trials[-1] in (1, 2):
                raise [KeyError, optuna.TrialPruned][trials[-1] - 1]

        settings = KEEPING_BEST | SGD | {"max_steps": 4, "per_device_train_batch_size": 8 // count}
        trainer = build(strategy, model_init, callbacks=[toys.On(step_begin=fail)], **settings)
        space = lambda trial: {"learning_rate": 0.05 if trial.number == 3 else 1e-4}  # noqa: E731
        best = trainer.hyperparameter_search(space, n_trials=4, catch=KeyError, ranks_per_trial=size)
        trainer.save_model("best")
        return toys.states(trainer), best.run_id, best.objective, trainer.evaluate()["eval_loss"]

    def alone(rank):
        settings = KEEPING_BEST | SGD | {"max_steps": 4, "per_device_train_batch_size": 8}
        trained = build("ddp", lambda: model(lora), **settings)
        trained.args.output_dir = "alone"
        trained.train()
        return trained.evaluate()["eval_loss"]

    states, best, score, after = ranks.agreed(body, count, deadline=200)
    assert (states, best) == (["COMPLETE", "FAIL", "PRUNED", "COMPLETE"], "3")
    if lora:
        import peft

        saved = peft.PeftModel.from_pretrained(model(), ranks.folder / "best")
    else:
        (saved := model()).load_state_dict(load_file(ranks.folder / "best/model.safetensors"))
    assert [score, after, loss_of(saved)] == close_to([ranks.agreed(alone, 1)] * 3, 1e-4)


@each("fsdp2", "zero3")
def test_optimize_builds_sharded_trainers_side_by_side(ranks, strategy):
    def body(rank, strategy, batch, size):
        def objective(trial):
            settings = SGD | toys.EVALUATING | {"max_steps": 2, "per_device_train_batch_size": batch}
            callbacks = [PruningCallback(trial, "eval_loss")]
            trained = build(strategy, model(), callbacks=callbacks, learning_rate=0.02 * (1 + trial.number), **settings)
            trained.train()
            return trained.evaluate()["eval_loss"]

        return [trial.value for trial in optimize(objective, 3, ranks_per_trial=size).trials]

    expected = ranks.agreed(lambda rank: body(rank, "ddp", 8, 1), 1)
    assert ranks.agreed(lambda rank: body(rank, strategy, 2, 2), 4, deadline=200) == close_to(expected, 1e-4)


@each()
@pytest.mark.long_cases("zero[12]")
def test_sigterm_saves_and_the_resumed_run_equals_an_unbroken_one(ranks, strategy):
    def body(rank, stops, resume):
        preempt = toys.at_step(3, lambda: stops and rank == 1 and os.kill(os.getpid(), signal.SIGTERM))
        trained = build(strategy, model(), callbacks=[preempt], optim="adamw_torch", learning_rate=0.01)
        trained.train(resume)
        return trained.evaluate()["eval_loss"]

    assert ranks.launch(lambda rank: body(rank, True, None)).codes == [143, 143]
    assert ranks.agreed(lambda rank: body(rank, False, True)) == close_to(
        ranks.agreed(lambda rank: body(rank, False, None)), 1e-6
    )


@each("fsdp2", "zero3")
def test_save_model_on_rank_0_alone_is_named(ranks, strategy):
    def body(rank):
        trained = build(strategy, model(), max_steps=1)
        trained.train()
        if rank == 0:
            trained.save_model()
        trained.evaluate()

    assert all(ranks.launch(body).codes)
    assert (
        "save_model() on all ranks" in json.loads((ranks.folder / "out/hf_ddp_ext_report.json").read_text())["remedy"]
    )


@each("fsdp2", "zero3")
def test_peers_raise_the_failing_ranks_error_and_a_broken_model_is_refused(ranks, strategy):
    def body(rank):
        def fail(module, inputs):
            if rank == 1 and trained.state.global_step == 1:
                raise torch.OutOfMemoryError("CUDA out of memory.")

        (built := model()).model.layers[1].register_forward_pre_hook(fail)
        trained = build(strategy, built)
        with pytest.raises(torch.OutOfMemoryError, match="Rank 1"):
            trained.train()
        with pytest.raises(RuntimeError, match="Build a new trainer"):
            trained.evaluate()

    ranks.run(body)


@each("zero2")
def test_the_private_parts_that_we_use_are_there(ranks, strategy):
    def body(rank):
        from deepspeed.utils import groups

        (trained := build(strategy, model(), max_steps=1)).train()
        assert groups._WORLD_GROUP.size() == 2
        assert trained.accelerator._optimizers == [trained.optimizer]
        assert trained.accelerator.state.deepspeed_plugin.hf_ds_config.mismatches == []

    ranks.run(body)


@each("fsdp2", "fsdp2 in parts", "zero2", "zero3")
@pytest.mark.long_cases("zero2")
def test_each_damaged_file_of_a_checkpoint_is_noticed(ranks, strategy):
    def body(rank):
        build(strategy, model(), max_steps=2, save_strategy="steps", save_steps=1).train()
        return damage.files_that_go_unnoticed("out")

    assert ranks.agreed(body, 3) == set()


@each("ddp", "fsdp2", "zero3")
@pytest.mark.parametrize("way", ["optimize", "hyperparameter_search"])
@pytest.mark.long_cases("zero3|optimize|ddp")
def test_memory_after_30_trials_is_that_after_3(ranks, strategy, way):
    def body(rank):
        return memory.after_3_and_30_trials(way, partial(build, strategy, max_steps=1), lambda: model())

    for early, late in ranks.run(body, deadline=400):
        assert late == early


@each("fsdp2")
def test_loading_on_the_first_rank_alone_is_refused_for_a_group_that_lacks_it(ranks, strategy):
    def body(rank):
        def objective(trial):
            settings = sharding.settings(strategy)["fsdp_config"] | {"cpu_ram_efficient_loading": True}
            build(strategy, model(), fsdp_config=settings, callbacks=[toys.at_step(1, lambda: time.sleep(2))]).train()
            return 0.0

        with pytest.raises(Exception, match="cpu_ram_efficient_loading only the first rank"):
            optimize(objective, 2, ranks_per_trial=2)

    ranks.run(body, 4)


@each("fsdp2", "zero3")
def test_a_sweep_of_a_sharded_script_leaves_the_winners_model(ranks, strategy):
    script = f"""
import sharding
args = TrainingArguments(**SETTINGS | sharding.settings({strategy!r}))
data = toys.sentences(48, 0, "tokens"), toys.sentences(7, 500, "tokens")
trainer = Trainer(toys.language_model(), args, toys.collate, *data)
trainer.train()
trainer.save_model("final")
"""
    sweeps.sweep_script(ranks, script, count=2, deadline=300)
    (saved := model()).load_state_dict(load_file(ranks.folder / "final/model.safetensors"))
    assert sweeps.states(ranks) == "COMPLETE COMPLETE COMPLETE"
    assert loss_of(saved) == close_to(sweeps.study(ranks).best_value, 1e-4)


ACCELERATE_CONFIGS = {
    "fsdp2": "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true, "
    "fsdp_state_dict_type: FULL_STATE_DICT, fsdp_cpu_ram_efficient_loading: false}",
    "zero3": "distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3, zero3_save_16bit_model: true}",
}


@each("fsdp2", "zero3")
@pytest.mark.long_cases("zero3")
def test_accelerates_config_file_shards_a_script_that_knows_nothing_of_it(ranks, strategy):
    script = f"""
import sharding
sharding.settings({strategy!r})
data = toys.sentences(48, 0, "tokens"), toys.sentences(7, 500, "tokens")
trainer = Trainer(toys.language_model(), TrainingArguments(**SETTINGS), toys.collate, *data)
trainer.train()
assert hasattr(trainer.model, "reshard") or all(hasattr(each, "ds_id") for each in trainer.model.parameters())
trainer.save_model("final")
"""
    top = "compute_environment: LOCAL_MACHINE\nnum_processes: 2\nmixed_precision: 'no'\n"
    (ranks.folder / "sharded.yaml").write_text(top + ACCELERATE_CONFIGS[strategy])
    text = sweeps.grid({"learning_rate": [1e-4, 0.1]})
    sweeps.sweep_script(ranks, script, text=text, flags=["--config-file=sharded.yaml"], count=2, deadline=300)
    (saved := model()).load_state_dict(load_file(ranks.folder / "final/model.safetensors"))
    assert loss_of(saved) == close_to(sweeps.study(ranks).best_value, 1e-4)
