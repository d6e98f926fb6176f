"""Commands on the hosts that people have. The devices are names in variables, and no GPU is needed."""

import json
import os
import sys

import pytest
import torch

import sweeps
import toys
from commands import HF_DDP, succeed
from hf_ddp_ext.runner import accelerate_config
from hf_ddp_ext.runner.agent import environment
from hf_ddp_ext.runner.agent.environment import Seat
from sweeps import BUILD, KEPT, TRAIN, command, grid, log_of, result_of, states, sweep_script

TWO = grid({"learning_rate": [0.01, 0.3]})
NO_FINAL = ["--no-final-run"]
SHOW = "print('SEES', json.dumps(dict(os.environ)), 'END')"
SLOW_START = "SETTINGS |= {'learning_rate': 2e-3, 'max_steps': 24}"


def variables_of(log):
    return json.loads(log.split("SEES")[1].rpartition("END")[0])


OWN_BATCHES = """
class Trainer(Trainer):
    def get_batch_samples(self, batches, count, device):
        return [batch for _, batch in zip(range(count), batches)], None
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [TRAIN.replace("trainer = ", "args._n_gpu = 2\ntrainer = "), OWN_BATCHES + TRAIN],
    ids=["DP", "own batches"],
)
def test_tune_runs_where_batches_are_left_to_trainer_and_still_has_rows(ranks, script):
    sweeps.write(ranks, SLOW_START, script.replace("9, 500", "32, 500"))
    command(ranks, ["tune", *NO_FINAL, "train.py"], 1)
    verdict = result_of(ranks, "train")["verdict"]
    assert verdict["outcome"] == "better"
    assert "no rows" not in verdict["sentence"]


def test_our_own_evaluations_take_at_most_the_trainings_batch_and_split_it(ranks):
    script = """
def limited(hidden, row):
    print("BATCH", len(row))
    if not hidden.requires_grad and len(row) > 1:
        raise torch.OutOfMemoryError("CUDA out of memory.")
args = TrainingArguments(**SETTINGS | {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 8})
Trainer(toys.Regressor(spy=limited), args, train_dataset=toys.points(80)).train()
"""
    sweep_script(ranks, script, text=TWO, flags=NO_FINAL)
    assert states(ranks) == "COMPLETE COMPLETE"
    assert "BATCH 8" not in log_of(ranks, 0)


@pytest.mark.parametrize(
    ("variables", "sharing", "shares"),
    [
        ({"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, 2, ["4,5", "6,7"]),
        ({"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b"}, None, ["MIG-a", "MIG-b"]),
        ({"HIP_VISIBLE_DEVICES": "2,3", "CUDA_VISIBLE_DEVICES": "2,3"}, None, ["2", "3"]),
        ({"ZE_AFFINITY_MASK": "0,1"}, 3, ["0", "1", "0"]),
        ({"ASCEND_RT_VISIBLE_DEVICES": "0,1,2"}, 2, ["0", "1"]),
    ],
)
def test_whichever_variable_is_set_is_narrowed(monkeypatch, variables, sharing, shares):
    monkeypatch.setattr(os, "environ", dict(variables))
    seats = []
    for rank in range(len(shares)):
        os.environ["LOCAL_RANK"] = str(rank)
        seats.append(Seat.own(sharing))
    assert [environment.devices_for([seat], 0) for seat in seats] == [dict.fromkeys(variables, each) for each in shares]
    assert environment.share_devices(seats) == (len(set(shares)) < len(shares))


def test_a_group_over_two_hosts_sees_only_its_own_devices(monkeypatch):
    places = [("a", "10.0.0.1", "6"), ("a", "10.0.0.1", "7"), ("b", "10.0.0.2", "0")]
    seats = [Seat(host, address, {"CUDA_VISIBLE_DEVICES": [device]}) for host, address, device in places]
    assert [environment.devices_for(seats, rank)["CUDA_VISIBLE_DEVICES"] for rank in range(3)] == ["6,7", "6,7", "0"]
    found = [environment.variables_for(seats, rank, 1234) for rank in range(3)]
    assert [each["LOCAL_RANK"] for each in found] == ["0", "1", "0"]
    assert {each["MASTER_ADDR"] for each in found} == {"10.0.0.1"}
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert environment.visible_devices() == {"CUDA_VISIBLE_DEVICES": ["0", "1"]}


def test_parallel_trials_are_each_the_plain_script_with_a_share_of_the_devices(ranks):
    own = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "GROUP_SIZE": "4", "RANK_LORA": "8", "ROLE_ARN": "a"}
    output = sweep_script(ranks, SHOW, TRAIN, text=TWO, flags=["--parallel=2"], count=2, env=own)
    seen = [variables_of(log_of(ranks, number)) for number in range(2)]
    assert {each["CUDA_VISIBLE_DEVICES"] for each in seen} == {"4,5", "6,7"}
    assert {"RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"}.isdisjoint(seen[0])
    assert own.keys() <= seen[0].keys()
    assert "  env CUDA_VISIBLE_DEVICES=4,5 hf-ddp run --set" in output
    assert result_of(ranks)["final_score"] == toys.close_to(sweeps.study(ranks).best_value)


@pytest.mark.slow
def test_a_trial_of_one_rank_has_no_launchers_variables_unless_it_needs_them(ranks):
    flags = ["--ranks-per-trial=1", *NO_FINAL]
    assert "2 times that of its own" in sweep_script(ranks, SHOW, TRAIN, text=TWO, flags=flags, count=2)
    assert "LOCAL_RANK" not in variables_of(log_of(ranks, 0))
    sweep_script(ranks, "assert os.environ['LOCAL_RANK'] == '0'", TRAIN, flags=[*flags, "--study-name=b"], count=2)


@pytest.mark.sampled
@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '0'" + TRAIN, "sets CUDA_VISIBLE_DEVICES to '0'"),
        (BUILD + "args.use_vllm, args.vllm_mode = True, 'server'\ntrainer.train()", "a vLLM server"),
    ],
)
def test_trials_that_would_share_a_device_or_a_server_are_refused(ranks, script, cause):
    env = {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert cause in sweep_script(ranks, script, flags=["--parallel=2"], count=2, code=2, env=env)
    assert not list(ranks.folder.glob(f"{KEPT}/run-*"))


def test_the_audit_hook_is_not_compiled(ranks):
    script = """
import torch._dynamo.convert_frame as frames
traced, stock = [], frames._compile
frames._compile = lambda code, *rest, **more: (traced.append(code.co_filename), stock(code, *rest, **more))[1]
@torch.compile(backend="eager")
def step(x):
    open("notes.txt", "w").close()
    return x + 1
step(torch.ones(1))
assert traced and not [name for name in traced if "hf_ddp_ext" in name], traced
"""
    sweep_script(ranks, script, TRAIN, text=grid({"learning_rate": [0.1]}), flags=NO_FINAL)
    assert not (ranks.folder / "notes.txt").exists()


def test_the_real_server_keeps_what_libraries_set_and_leaves_the_scripts_own_modules_alone(ranks):
    """`evaluate` and `hydra` are names that it loads ahead."""
    for name, text in (("site/hydra.py", "import os\nos.environ['SET_BY_LIBRARY'] = '1'"), ("site/evaluate.py", "")):
        (ranks.folder / name).parent.mkdir(exist_ok=True)
        (ranks.folder / name).write_text(text)
    (ranks.folder / "jobs").mkdir()
    (ranks.folder / "jobs/evaluate.py").write_text("IS_OWN = True")
    script = "import evaluate, hydra\nassert evaluate.IS_OWN and os.environ['SET_BY_LIBRARY']\n"
    script += "assert 'hf_ddp_ext.runner.agent.preload' in sys.modules and __import__('gc').get_freeze_count()"
    sweeps.write(ranks, script, TRAIN, "trainer.save_model('final')", name="jobs/train.py")
    (ranks.folder / "sweep.yaml").write_text(TWO)
    env = {"PYTHONPATH": os.pathsep.join([str(ranks.folder / "site"), os.environ["PYTHONPATH"]])}
    assert "Its model: final" in succeed([*HF_DDP, "sweep", "sweep.yaml", "jobs/train.py"], ranks.folder, env, 300)


CONFIG = "compute_environment: LOCAL_MACHINE\ndistributed_type: %s\nnum_processes: %d\nmixed_precision: '%s'\n"


@pytest.mark.slow
def test_a_config_file_gives_accelerates_own_variables(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    (tmp_path / "a.yaml").write_text(CONFIG % ("FSDP", 4, "bf16") + "fsdp_config: {fsdp_version: 2}")
    assert accelerate_config.apply(str(tmp_path / "a.yaml")) == 4
    assert {"ACCELERATE_USE_FSDP=true", "FSDP_VERSION=2", "ACCELERATE_MIXED_PRECISION=bf16"} <= set(
        accelerate_config.settings()
    )


@pytest.mark.slow
def test_another_config_file_is_a_change_and_the_printed_command_has_it(ranks):
    (ranks.folder / "a.yaml").write_text(CONFIG % ("'NO'", 1, "no"))
    text = grid({"learning_rate": [0.1]}, command=["accelerate", "launch", "--config_file", "a.yaml", "train.py"])
    assert "  hf-ddp run --config-file a.yaml --set" in sweep_script(ranks, SHOW, TRAIN, text=text)
    assert variables_of(log_of(ranks, 0))["ACCELERATE_MIXED_PRECISION"] == "no"
    (ranks.folder / "b.yaml").write_text(CONFIG % ("'NO'", 1, "bf16"))
    assert "a change to accelerate's config" in sweep_script(ranks, text=text, flags=["--config-file=b.yaml"], code=2)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="accelerate's launcher")
def test_under_accelerate_launch_the_printed_command_repeats_it(ranks):
    (ranks.folder / "a.yaml").write_text(CONFIG % ("'NO'", 1, "no"))
    sweeps.write(ranks, TRAIN)
    launcher = ["accelerate", "launch", "--config_file", "a.yaml", "-m", "hf_ddp_ext"]
    output = succeed([*launcher, "tune", "--dry-run", "train.py"], ranks.folder, deadline=300)
    assert f"{' '.join(launcher)} run --set learning_rate" in output
