"""What a sweep ends by printing: the best trial's values, its folder, and the command that repeats it."""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path

from optuna.trial import FrozenTrial

from hf_ddp_ext import masking
from hf_ddp_ext.log import table
from hf_ddp_ext.scripts.run.script import Script
from hf_ddp_ext.scripts.sweep.command import as_text, for_shell
from hf_ddp_ext.scripts.sweep.document import Value
from hf_ddp_ext.scripts.sweep.file import Metric, SweepFile, is_constant
from hf_ddp_ext.scripts.sweep.parameters import Stored
from hf_ddp_ext.search.study.describe import printable
from hf_ddp_ext.search.study.records import TrialRecord


def show(best: FrozenTrial, script: Script, file: SweepFile, output_dir: list[str], ranks: int) -> None:
    values = _values(best, file)
    on_one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(ranks)
    words = ["hf-ddp", "run", *(["--nproc-per-node", str(ranks)] if ranks > 1 and on_one_host else [])]
    words += [*script.words, *file.command.arguments, *file.command.flags(values), *output_dir]
    shown = masking.mask_command(words)
    how = "" if on_one_host or ranks == 1 else f", start this on {ranks} ranks as you started the sweep"
    lines = [
        f"Trial {best.number} is the best, with {_name_of_score(best, file.metric)} = {best.value:.6g}.",
        table([(name, printable(as_text(values[name]))) for name in best.params]),
        *(f"Its folder: {folder}" for folder in _folders(best)),
        f"In the command below, {masking.MASK} stands for a token or a password." if shown != words else "",
        f"To train with these values again{how}:",
        f"  {for_shell(shown)}",
    ]
    encoding = sys.stdout.encoding or "utf-8"  # a pipe on Windows cannot take every character
    print("\n".join(filter(None, lines)).encode(encoding, "backslashreplace").decode(encoding), flush=True)


def _values(trial: FrozenTrial, file: SweepFile) -> dict[str, Value]:
    """Return the values that the trial had, although the file may no longer search all of them."""
    stored = {name: each.at(0) for name, each in file.parameters.items() if is_constant(each)} | trial.params
    current = {
        name: each for name, each in file.parameters.items() if name in file.searched or name not in trial.params
    }
    return {
        name: current[name].restore(value) if name in current else _decoded(value)  # type: ignore[arg-type]
        for name, value in stored.items()
    }


def _decoded(stored: Stored) -> Value:
    """A study holds a list as JSON text."""
    with suppress(ValueError):
        if isinstance(stored, str) and isinstance(value := json.loads(stored), list) and as_text(value) == stored:
            return value
    return stored


def _name_of_score(trial: FrozenTrial, metric: Metric) -> str:
    """Say so if a name such as `accuracy` was taken for `eval_accuracy`."""
    logged = next((name for name in metric.spellings if name in trial.user_attrs.get("metrics", ())), None)
    return logged if logged == f"eval_{metric.name}" else metric.name


def _folders(trial: FrozenTrial) -> list[Path]:
    """Return where its first trainer saved. A script that adds to the name of its `output_dir` moves that deeper."""
    record = TrialRecord.of(trial)
    runs = [Path(root, record.folders[0]) for root in record.roots]
    firsts = [min(found) for run in runs if (found := [path for path in run.glob("trainer-*") if path.is_dir()])]
    return [folder for folder in firsts if not any(folder in other.parents for other in firsts)]
