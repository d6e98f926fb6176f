"""A sweep of 12 trials on two ranks, beside a loop that starts torchrun for each. The target is 3 times as fast.

python benchmarks/sweep.py
python benchmarks/sweep.py memory    # an agent's memory over 200 trials
python benchmarks/sweep.py files     # the time of a trial in an empty project, and in one with 50,000 files
"""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import shared

TARGET = 3
GRID = {"learning_rate": [3e-4, 1e-3, 3e-3, 1e-2], "hidden_size": [16, 32, 64]}
FIXED = ["--use_cpu", "--report_to=none", "--disable_tqdm=True", "--max_steps=40", "--save_strategy=no"]
FIXED += ["--average_tokens_across_devices=False"]  # or stock Trainer would double this model's loss on two ranks


@dataclass
class ModelOptions:
    hidden_size: int = 32


def train() -> None:
    """The script under test, which uses stock transformers only. It teaches a BERT of two layers to find a token."""
    import torch
    import transformers

    parser = transformers.HfArgumentParser([transformers.TrainingArguments, ModelOptions])
    args, options = parser.parse_args_into_dataclasses(sys.argv[2:])
    transformers.set_seed(args.seed)
    rows = [{"input_ids": ids, "labels": int(7 in ids)} for ids in torch.randint(1, 24, (704, 16))]
    sizes = {"hidden_size": options.hidden_size, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 24}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**sizes, **no_dropout, num_attention_heads=2)
    model = transformers.BertForSequenceClassification(config)
    trainer = transformers.Trainer(model, args, train_dataset=rows[64:], eval_dataset=rows[:64])
    trainer.train()
    trainer.save_metrics("eval", trainer.evaluate())
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()  # under torchrun, gloo can abort a rank that exits right after a gather


def main() -> None:
    from hf_ddp_ext.search.study.storage import load_study

    with tempfile.TemporaryDirectory() as name:
        folder, script = Path(name), [__file__, "train", *FIXED]
        parameters = {name: {"values": values} for name, values in GRID.items()}
        (folder / "sweep.json").write_text(json.dumps({"method": "grid", "parameters": parameters}))
        sweep = [sys.executable, "-m", "hf_ddp_ext", "sweep", "--nproc-per-node=2", f"--study-dir={folder / 'study'}"]
        words = [*sweep, str(folder / "sweep.json"), *script, f"--output_dir={folder / 'out'}"]
        ours = shared.timed([words], folder / "log")
        trials = load_study(folder / "study/study.log", "sweep").trials
        loop, differences = 0.0, []
        for number, point in enumerate(itertools.product(*GRID.values())):
            alone = folder / f"alone-{number}"
            values = [f"--{name}={value}" for name, value in zip(GRID, point, strict=True)]
            loop += shared.timed([[*shared.two_ranks(), *script, *values, f"--output_dir={alone}"]], folder / "log")
            score = json.loads((alone / "eval_results.json").read_text())["eval_loss"]
            differences.append(abs(score - trials[number].value))
    print(f"loop over torchrun {loop:.0f} s, hf-ddp sweep {ours:.0f} s: {loop / ours:.1f} times as fast")
    print(f"the scores differ by at most {max(differences):.1g}")
    sys.exit(loop / ours < TARGET or max(differences) > 1e-4)


def memory() -> None:
    """The agent is also the coordinator here, and holds the whole study."""
    with tempfile.TemporaryDirectory() as name:
        space = {"learning_rate": {"min": 1e-4, "max": 1e-2}}
        Path(name, "sweep.json").write_text(json.dumps({"method": "random", "run_cap": 200, "parameters": space}))
        script = [str(Path(name, "sweep.json")), __file__, "train", *FIXED, "--max_steps=1", f"--output_dir={name}"]
        words = [sys.executable, "-m", "hf_ddp_ext", "sweep", f"--study-dir={name}/study", *script]
        with psutil.Popen(words, env=os.environ | shared.ONE_CORE_EACH, stderr=subprocess.PIPE, text=True) as agent:
            for line in agent.stderr:
                if found := re.search(r"Trial (9|99|199) starts", line):
                    print(f"trial {found[1]}: {agent.memory_info().rss >> 20} MiB, {agent.num_fds()} open files")


def files() -> None:
    """Half of the files are in the script's output folder."""
    from hf_ddp_ext.search.study.storage import load_study

    for count in (0, 50_000):
        with tempfile.TemporaryDirectory() as name:
            os.chdir(name)
            for number in range(count):
                file = Path("out" if number % 2 else "data", str(number // 500), f"{number}.txt")
                file.parent.mkdir(parents=True, exist_ok=True)
                file.touch()
            space = {"learning_rate": {"min": 1e-4, "max": 1e-2}}
            Path("sweep.json").write_text(json.dumps({"method": "random", "run_cap": 12, "parameters": space}))
            sweep = [sys.executable, "-m", "hf_ddp_ext", "sweep", "--storage=study.log", "sweep.json"]
            shared.timed([[*sweep, __file__, "train", *FIXED, "--max_steps=1", "--output_dir=out"]], Path("log"))
            starts = [trial.datetime_start for trial in load_study("study.log", "sweep").trials]
            seconds = statistics.median((b - a).total_seconds() for a, b in itertools.pairwise(starts))
            print(f"{count} files: a trial of one step takes {seconds:.2f} s")


if __name__ == "__main__":
    {"train": train, "memory": memory, "files": files, "": main}["".join(sys.argv[1:2])]()
