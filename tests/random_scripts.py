"""Sweeps of random scripts that save, append, clear, reload, resume and fold, over files that are there already.

python tests/random_scripts.py [SEED ...] [--count N] [--first N]
"""

import os
import random
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import torch

import sweeps
import toys
from harness import Ranks, wait_for
from seeded import run_seeds

HEAD = """
import shutil, numpy
from safetensors.torch import load_file, save_file
RATE = 0.01
OUTSIDE = os.path.join(os.path.dirname(os.getcwd()), "outside")
def at(name):
    paths = {"here": name, "absolute": os.path.abspath(name), "outside": os.path.join(OUTSIDE, name)}
    return paths[PLACES.get(name, "here")]
def build(first=0, **more):
    args = TrainingArguments(**SETTINGS | {"output_dir": at("out"), "learning_rate": RATE} | SAVING | more)
    rows = toys.points(24)
    data = {"train_dataset": rows[:first] + rows[first + 8 :], "eval_dataset": rows[first : first + 8]}
    trainer = Trainer(toys.Regressor(), args, **data)
    trainer.add_callback(toys.On(step_end=lambda *_: open("cache/steps", "a").write(".")))
    return trainer
"""
NAMES = ["out", "final", "notes.txt", "results.csv", "model.pt", "table.npy", "old", "latest", "deep"]
ANY_TIME = [
    "open(at('notes.txt'), 'w').write(str(RATE))",
    "print(RATE, file=open(at('results.csv'), 'a'), flush=True)",
    "os.path.exists(at('notes.txt')) and open(at('notes.txt'), 'r+').write('new')",
    "os.path.exists(at('notes.txt')) and os.rename(at('notes.txt'), at('notes.txt') + '.bak')",
    "open(at('notes.txt') + '.bak', 'a').write('more')",
    "Path(at('results.csv')).unlink(missing_ok=True)",
    "Path(at('notes.txt') + '.new').write_text('a'); os.replace(at('notes.txt') + '.new', at('notes.txt'))",
    "shutil.rmtree(at('final'), ignore_errors=True)",
    "shutil.rmtree(at('old'), ignore_errors=True); os.path.isdir(at('final')) and shutil.move(at('final'), at('old'))",
    "os.path.isdir(at('final')) and shutil.copytree(at('final'), at('old'), dirs_exist_ok=True)",
    "os.makedirs(at('deep') + '/a/b', exist_ok=True); Path(at('deep') + '/a/b/c').write_text(str(RATE))",
    "numpy.save(at('table.npy'), [RATE])",
    "open('link.txt', 'w').write(str(RATE))",
    "open('twin.txt', 'a').write(str(RATE))",
    "Path(at('latest')).unlink(missing_ok=True); os.symlink('out', at('latest'))",
    "os.path.exists(at('results.csv')) and (os.chmod(at('results.csv'), 0o600), os.truncate(at('results.csv'), 2))",
]
BEFORE = ["shutil.rmtree(at('out'), ignore_errors=True)", "os.makedirs(at('out'), exist_ok=True)"]
TRAININGS = [
    "trainer = build()\ntrainer.train()",
    "trainer = build()\ntrainer.train()",
    "for first in (0, 8):\n    trainer = build(first)\n    trainer.train()\n    trainer.evaluate()",
    "build(max_steps=3, save_strategy='steps', save_total_limit=None).train()\n"
    "trainer = build()\ntrainer.train(at('out') + '/checkpoint-3')",
]
AFTER = [
    "trainer.evaluate()",
    "trainer.save_model(at('final'))",
    "trainer.save_model()",
    "trainer.save_model()\ntrainer.model.load_state_dict(load_file(at('out') + '/model.safetensors'))\n"
    "trainer.evaluate()",
    "torch.save(trainer.model.state_dict(), at('model.pt')); trainer.model.load_state_dict(torch.load(at('model.pt')))",
    "os.makedirs(at('final'), exist_ok=True)\n"
    "save_file(trainer.model.state_dict(), at('final') + '/model.safetensors')",
    "toys.padding_collator().tokenizer.save_pretrained(at('final'))",
    "trainer.save_metrics('eval', {'loss': trainer.evaluate()['eval_loss']})",
]
SAVINGS = [{}, {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}, toys.KEEPING_BEST]
THEIRS = ["notes.txt", "results.csv", "model.pt", "table.npy", "final/model.safetensors", "final/tokenizer.json"]
THEIRS += ["out/model.safetensors", "out/checkpoint-1/optimizer.pt", "out/checkpoint-2/trainer_state.json", "old/a"]
# They hold times, or the order of a set.
VARYING = ("trainer_state.json", "training_args.bin", "rng_state.pth", "hf_ddp_ext_files.json", "bookmark_0.json")


def draw(seed):
    chance = random.Random(seed)
    places = {name: chance.choice(["here", "here", "absolute", "outside"]) for name in NAMES}
    lines = [f"PLACES = {places}", f"SAVING = {chance.choice(SAVINGS)}", *chance.sample(ANY_TIME + BEFORE, 3)]
    lines += [chance.choice(TRAININGS), *chance.sample(ANY_TIME + 3 * AFTER, 5)]
    theirs = [name for name in THEIRS if chance.random() < 0.7]
    stop = chance.choice([signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
    return "\n".join(lines), places, theirs, stop, chance.randint(1, 11), chance.uniform(0, 0.1)


def lay_out(top, script, places, theirs):
    project = top / "project"
    for name in ("project/cache", "project/empty", "outside", "temporary"):
        (top / name).mkdir(parents=True)
    for name in theirs:
        path = top / ("outside" if places[name.partition("/")[0]] == "outside" else "project") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('{"global_step": 2}' if name.endswith(".json") else f"the user's {name}")
    for name in ("linked.txt", "twinned.txt"):
        (top / "outside" / name).write_text("the user's")
    (project / "link.txt").symlink_to("../outside/linked.txt")
    os.link(top / "outside/twinned.txt", project / "twin.txt")
    ranks = Ranks(project)
    ranks.env["TMPDIR"] = str(top / "temporary")
    sweeps.write(ranks, HEAD, script, "\n")
    (project / "sweep.yaml").write_text(sweeps.grid({"RATE": [0.02, 0.2]}))
    return ranks


def state(top, exactly=True):
    found = sweeps.snapshot(top, ("hf-ddp-studies", "cache", "__pycache__", "launch-", "temporary"))
    if exactly:
        return found | {f"{name}'s mode": (top / name).lstat().st_mode for name in found}
    for name in [name for name in found if name.endswith((".pt", ".pth")) and found[name].startswith(b"PK")]:
        found[name] = "" if name.endswith(VARYING) else repr(torch.load(top / name))  # each file has an id of its own
    return {name: "" if name.endswith(VARYING) else content for name, content in found.items()}


def check(seed, folder):
    script, places, theirs, stop, step, delay = draw(seed)
    top = Path(folder, "swept")
    ranks = lay_out(top, script, places, theirs)
    before = state(top)
    words = ["sweep", "--no-final-run", "sweep.yaml", "train.py"]
    steps = ranks.folder / "cache/steps"

    def interrupt(processes):
        wait_for(lambda: (steps.exists() and steps.stat().st_size >= step) or not processes[0].is_alive(), 120)
        time.sleep(delay)
        os.kill(processes[0].pid, stop)

    outcome = ranks.launch(lambda rank: sweeps.agent(words), 1, meanwhile=interrupt, deadline=180)
    assert steps.stat().st_size >= step, f"Error: it was never interrupted\n{outcome.output}"
    wait_for(lambda: not sweeps.processes_in(ranks.folder))
    if stop != signal.SIGKILL:
        assert_same(state(top), before, f"after {stop.name}")
    sweeps.command(ranks, words, 1)
    assert_same(state(top), before, "without a final run")
    assert len({trial.value for trial in sweeps.trials(ranks)} - {None}) == 2, "Error: two trials have one score"

    sweeps.command(ranks, [word for word in words if word != "--no-final-run"], 1)
    copy = Path(folder, "plain")
    sweeps.command(lay_out(copy, script, places, theirs), shlex.split(sweeps.result_of(ranks)["command"])[1:], 1)
    assert_same(state(top, exactly=False), state(copy, exactly=False), "beside the printed command")
    shutil.rmtree(copy)


def assert_same(found, expected, when):
    differing = [name for name in found | expected if found.get(name) != expected.get(name)]
    assert not differing, f"Error: {when}, these differ: {differing}"


if __name__ == "__main__":
    run_seeds(sys.modules[__name__], 200)
