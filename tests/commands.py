"""Running real commands, each with a deadline."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from harness import Hung, kill_tree

PROJECT = Path(__file__).resolve().parent.parent
SCRIPT = str(PROJECT / "tests" / "script.py")
HF_DDP = [sys.executable, "-m", "hf_ddp_ext"]
UNEDITED = str(PROJECT / "tests" / "unedited.py")
TRAINING = ["--max_steps=8", "--optim=sgd", "--report_to=none", "--disable_tqdm", "True", "--use_cpu"]


class Command:
    def __init__(self, words, cwd, env=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        bin_first = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = os.environ | {"OMP_NUM_THREADS": "1", "PATH": bin_first} | (env or {})
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(
            [str(word) for word in words], cwd=cwd, env={k: v for k, v in env.items() if v is not None}, **streams
        )

    @property
    def output(self):
        return (
            os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace") if hasattr(os, "pread") else self._read()
        )

    def _read(self):
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def wait(self, deadline=180):
        try:
            return self.process.wait(deadline)
        except subprocess.TimeoutExpired:
            raise Hung(f"still running after {deadline} s:\n{self.output[-6000:]}") from None
        finally:
            self.end()

    def end(self):
        if self.process.poll() is None:
            kill_tree(self.process.pid)
            self.process.wait()


def succeed(words, cwd, env=None, deadline=180):
    command = Command(words, cwd, env)
    code = command.wait(deadline)
    assert code == 0, f"exit code {code}:\n{command.output[-8000:]}"
    return command.output


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def results_in(folder):
    """What each rank of script.py wrote, which must be the same."""
    texts = [path.read_text() for path in Path(folder).glob("result-*")]
    assert len(set(texts)) == 1, texts
    return len(texts), texts[0]
