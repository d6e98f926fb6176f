import copy
import dataclasses
import os
import pickle
import subprocess
import sys
import time
import weakref

import pytest
import torch
import torch.distributed as dist
import transformers

import toys
from hf_ddp_ext import DDPArgumentsMixin, DDPCallback, DDPTrainingArguments
from hf_ddp_ext.environments.backend import Hardware, choose
from hf_ddp_ext.errors import SetupError
from toys import trainer, weights

BOTH = frozenset({"gloo", "nccl"})


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        (Hardware("linux", "cuda", BOTH), "nccl"),
        (Hardware("linux", "cuda", BOTH, shared_gpu=True), "gloo"),
        (Hardware("linux", None, BOTH), "gloo"),
        (Hardware("win32", "cuda", BOTH), "gloo"),
        (Hardware("darwin", "mps", BOTH), "gloo"),
        (Hardware("linux", "xpu", BOTH), None),
    ],
)
def test_backend_choice(hardware, expected):
    assert choose(hardware, None)[0] == expected
    assert choose(hardware, "gloo")[0] == "gloo"
    if expected != "nccl":
        with pytest.raises(SetupError, match=f"cannot work here.*Use ddp_backend={expected!r}"):
            choose(hardware, "nccl")


@pytest.mark.slow
def test_ranks_train_together_without_use_cpu_and_after_evaluate(ranks):
    def body(rank):
        trained = trainer(toys.Regressor(seed=rank), use_cpu=False, bf16=True)
        trained.evaluate()
        trained.train()
        trained.train()
        assert isinstance(trained.model_wrapped, torch.nn.parallel.DistributedDataParallel)
        return weights(trained.model)

    ranks.agreed(body, env={"CUDA_VISIBLE_DEVICES": ""})
    assert ranks.output.count("backend gloo: ") == 1


def test_stock_arguments_that_would_train_apart_are_refused(ranks):
    def body(rank):
        with pytest.raises(SetupError, match=r"2 ranks.*copy of its own"):
            trainer(stock=True, callbacks=[DDPCallback()])

    srun = {"SLURM_JOB_ID": "1", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2"}
    ranks.run(body, 1, env=srun | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NODELIST": "localhost"})


def test_the_callback_works_with_stock_arguments_and_add_callback(ranks):
    def body(rank):
        trained = trainer(
            stock=True,
            callbacks=[toys.On(step_end=lambda _, control: setattr(control, "should_training_stop", rank == 1))],
        )
        trained.add_callback(DDPCallback)
        return trained.train().global_step

    assert ranks.agreed(body) == 1


def test_ddp_timeout_holds_on_the_cpu(ranks):
    def body(rank):
        toys.arguments(ddp_timeout=2)
        if rank == 1:
            time.sleep(4)
            return
        with pytest.raises(RuntimeError, match="Timed out waiting 2000ms"):
            dist.all_reduce(torch.ones(1))

    ranks.run(body)


def test_an_existing_group_is_adopted_and_may_be_destroyed(ranks):
    def body(rank):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        group, trained = dist.group.WORLD, trainer(use_cpu=False)
        trained.train()
        assert dist.group.WORLD is group and trained.args.world_size == 2
        dist.destroy_process_group()
        return weights(trained.model)

    ranks.agreed(body, env={"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""})


def test_plain_python_is_one_rank(ranks):
    def body(rank):
        searched = toys.searcher(ddp_backend="gloo")
        searched.hyperparameter_search(toys.rate_space, n_trials=2)
        return searched.args.world_size, dist.is_initialized(), toys.states(searched)

    assert ranks.agreed(body, 1) == (1, False, ["COMPLETE"] * 2)


def test_the_parser_the_mixin_and_copies(ranks):
    def body(rank):
        @dataclasses.dataclass
        class Theirs(transformers.TrainingArguments):
            extra: list[int] = dataclasses.field(default_factory=list)

        class Mixed(DDPArgumentsMixin, Theirs):
            pass

        words = ["--local-rank=0", "--ddp_hang_timeout", "2.5", "--ddp_presharded_data", "--extra", "1", "--use_cpu"]
        (args,) = transformers.HfArgumentParser(Mixed).parse_args_into_dataclasses(words)
        assert (args.ddp_hang_timeout, args.ddp_presharded_data, args.extra) == (2.5, True, [1])
        assert {type(clone) for clone in (copy.copy(args), copy.deepcopy(args), dataclasses.replace(args))} == {Mixed}
        with pytest.raises(TypeError, match="List the mixin first"):
            type("Backwards", (Theirs, DDPArgumentsMixin), {})
        with pytest.raises(SetupError, match="0 or more, not -1"):
            DDPTrainingArguments(ddp_hang_timeout=-1)
        typed = DDPTrainingArguments(ddp_hang_timeout=float("inf"), ddp_presharded_data="False")
        assert (typed.ddp_hang_timeout, typed.ddp_presharded_data) == (0, False)
        with pytest.raises(SetupError, match="True or False, not 'maybe'"):
            DDPTrainingArguments(ddp_presharded_data="maybe")
        with pytest.raises(SetupError, match="Did you mean 'learning_rate'"):
            DDPTrainingArguments(ddp_may_differ=["learnig_rate"])

    ranks.run(body, 1)


def test_settings_that_differ_are_refused_with_a_table(ranks):
    def body(rank):
        with pytest.raises(ValueError) as caught:
            trainer(
                toys.Regressor(6 + (rank == 2)), learning_rate=0.07 if rank == 1 else 0.05, output_dir=f"out-{rank}"
            ).train()
        trainer(learning_rate=0.01 * rank, ddp_may_differ=["learning_rate"]).train()
        return " ".join(str(caught.value).split())

    for message in ranks.run(body, 3):
        assert "learning_rate ranks 0, 2 0.05 rank 1 0.07" in message
        assert "parameter first.weight ranks 0-1 [6, 3] float32 rank 2 [7, 3]" in message and "out-" not in message


@pytest.mark.slow
def test_a_checkpoint_resumes_where_the_package_is_absent(ranks):
    ranks.run(
        lambda rank: trainer(
            toys.classifier(), train=toys.Stream(toys.sentences(40)), save_strategy="steps", save_steps=3
        ).train()
    )
    script = """
import sys
sys.modules["hf_ddp_ext"] = None
import torch, transformers as hf
assert type(torch.load("out/checkpoint-3/training_args.bin", weights_only=False)) is hf.TrainingArguments
model = hf.AutoModelForSequenceClassification.from_pretrained("out/checkpoint-3")
args = hf.TrainingArguments("again", max_steps=5, report_to="none", use_cpu=True)
trainer = hf.Trainer(model, args, train_dataset=[{"input_ids": [1, 2], "labels": 0}] * 50)
assert trainer.train("out/checkpoint-3").global_step == 5
"""
    subprocess.run([sys.executable, "-c", script], cwd=ranks.folder, check=True, timeout=120)


@pytest.mark.slow
def test_importing_patches_nothing_and_starts_nothing():
    script = """
import psutil, sys, threading
import hf_ddp_ext
assert "torch" not in sys.modules
from transformers import Trainer
before = dict(vars(Trainer)), threading.active_count(), psutil.Process().net_connections("all")
from hf_ddp_ext import *
assert (dict(vars(Trainer)), threading.active_count(), psutil.Process().net_connections("all")) == before
assert "sqlalchemy" not in sys.modules
sys.modules["ray"] = None
try:
    from hf_ddp_ext.ray import run
except ImportError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert "hf_ddp_ext[ray]" in done.stdout, done.stderr


def test_a_subclass_keeps_its_methods_in_a_pickle_but_not_in_training_args_bin(ranks):
    source = "from hf_ddp_ext import DDPTrainingArguments\nclass Own(DDPTrainingArguments):\n    def twice(self): ...\n"
    (ranks.folder / "own_arguments.py").write_text(source)

    def body(rank):
        sys.path.insert(0, os.getcwd())
        from own_arguments import Own

        args = toys.arguments(Own)
        torch.save(args, "args.bin")
        return type(pickle.loads(pickle.dumps(args))) is Own, type(torch.load("args.bin", weights_only=False))

    assert ranks.run(body, 1) == [(True, transformers.TrainingArguments)]


def test_a_model_that_the_caller_deletes_is_freed(ranks):
    def body(rank):
        teacher = toys.Regressor()
        reference = weakref.ref(teacher)
        trainer().train()
        del teacher
        return reference() is None

    assert ranks.agreed(body)
