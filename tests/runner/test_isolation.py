"""Each trial of a sweep is a job of its own."""

import sys

import pytest

import sweep_kills
import sweeps
from commands import HF_DDP, Command
from harness import wait_for
from hf_ddp_ext import cli
from sweeps import BUILD, KEPT, RATES, TRAIN, grid, log_of, processes_in, states, sweep_script, trials

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="signals and process groups")
STUCK = (
    BUILD + "if args.learning_rate == 0.3:\n    Path('cache/stuck.log').touch()\n    time.sleep(600)\ntrainer.train()\n"
)


def test_nothing_of_one_trial_reaches_the_next(ranks):
    script = """
import io, multiprocessing, subprocess
assert not hasattr(toys, "was_here") and "LEFT_OVER" not in os.environ
toys.was_here, os.environ["LEFT_OVER"] = True, "1"
multiprocessing.set_start_method("spawn")
subprocess.Popen(["sleep", "600"])
torch.distributed.init_process_group("gloo")
"""
    end = """
print("JOB", os.environ["RANK"], os.environ["LOCAL_RANK"], args.world_size, args.gradient_accumulation_steps)
sys.stdout = io.StringIO()
os.chdir("..")
torch.distributed.destroy_process_group()
raise SystemExit(0)
"""
    output = sweep_script(ranks, script, TRAIN, end, flags=["--ranks-per-trial=2", "--no-final-run"], count=4)
    assert states(ranks) == "COMPLETE COMPLETE COMPLETE" and "Best: trial 1" in output
    for number in range(2):  # the third ends with its score
        assert "JOB 0 0 2 2" in log_of(ranks, number)
        assert "JOB 1 1 2 2" in (sweeps.folder(ranks, number) / "output.1.log").read_text()
    assert processes_in(ranks.folder) == []


@pytest.mark.slow
def test_a_slow_trial_is_ended_by_its_timeout(ranks):
    sweep_script(ranks, STUCK, flags=["--trial-timeout=8"], count=2)
    assert states(ranks) == "COMPLETE FAIL COMPLETE" and "trial_timeout" in trials(ranks)[1].user_attrs["failure"]
    assert processes_in(ranks.folder) == []


def test_one_trial_is_ended_on_request(ranks):
    def stop(processes):
        wait_for((ranks.folder / "cache/stuck.log").exists)
        assert cli.main(["study", "stop", str(ranks.folder / KEPT), "--trial", "1"]) == 0

    sweep_script(ranks, STUCK, meanwhile=stop)
    assert states(ranks) == "COMPLETE FAIL COMPLETE" and "study stop" in trials(ranks)[1].user_attrs["failure"]


@pytest.mark.slow
def test_a_hang_inside_a_trial_is_named_and_costs_that_trial(ranks):
    script = """
SETTINGS["ddp_hang_timeout"] = 3
%s
if args.learning_rate == 0.3 and args.process_index == 1:
    trainer.add_callback(toys.at_step(2, lambda: time.sleep(600)))
trainer.train()
"""
    sweep_script(ranks, script % BUILD, count=2)
    assert states(ranks) == "COMPLETE FAIL COMPLETE" and "on_step_end" in trials(ranks)[1].user_attrs["failure"]


@pytest.mark.slow
def test_paused_trials_outlive_two_kills_in_a_row(ranks):
    script = """
SETTINGS["max_steps"] = 16
%s
def note(state, control):
    with open("cache/steps.log", "a") as file:
        print(args.learning_rate, state.global_step, file=file)
    if args.learning_rate == 0.004 and Path("cache/kill.log").exists():
        os.kill(int(Path("cache/kill.log").read_text()), signal.SIGKILL)
        time.sleep(600)
trainer.add_callback(toys.On(step_end=note))
trainer.train()
"""
    sweeps.write(ranks, script % BUILD)
    (ranks.folder / "sweep.yaml").write_text(grid({"learning_rate": [0.1, 0.2, 0.003, 0.004]}))
    words = ["sweep", "--scheduler=halving", "--no-final-run", "sweep.yaml", "train.py"]
    (ranks.folder / "cache").mkdir()
    for _ in range(2):
        aim = lambda processes: (ranks.folder / "cache/kill.log").write_text(str(processes[0].pid))  # noqa: E731
        assert ranks.launch(lambda rank: sweeps.agent(words), 1, meanwhile=aim).codes == [-9]
    (ranks.folder / "cache/kill.log").unlink()
    assert "Best: trial 1" in sweeps.command(ranks, words, 1)
    steps = (ranks.folder / "cache/steps.log").read_text().splitlines()
    assert steps.count("0.2 1") == steps.count("0.2 16") == 1 and steps.count("0.004 1") == 3


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.long_cases("1")
def test_seeded_kills_lose_no_finished_trial(tmp_path, seed):
    sweep_kills.check(seed, tmp_path)


@pytest.mark.slow
def test_early_variables_take_effect_and_sigkill_of_the_command_leaves_no_process(ranks):
    start = "import os\nos.environ['HF_HOME'] = os.path.abspath('own-cache')\nimport huggingface_hub\n"
    check = "assert huggingface_hub.constants.HF_HOME.endswith('own-cache')\n"
    (ranks.folder / "train.py").write_text(start + sweeps.HEAD + check + STUCK)
    (ranks.folder / "sweep.yaml").write_text(grid(RATES))
    job = Command([*HF_DDP, "sweep", "--nproc-per-node=2", "sweep.yaml", "train.py"], ranks.folder)
    try:
        wait_for(lambda: (ranks.folder / "cache/stuck.log").exists() or job.process.poll() is not None, 300)
        assert states(ranks) == "COMPLETE RUNNING", job.output
        job.process.kill()
        wait_for(lambda: not processes_in(ranks.folder))
    finally:
        job.end()
