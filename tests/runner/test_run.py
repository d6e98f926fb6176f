"""`hf-ddp run`. Forked ranks have imported transformers already, so one test starts real commands."""

import dataclasses
import sys
from pathlib import Path

import pytest
import transformers

import toys
from commands import HF_DDP, TRAINING, UNEDITED, Command, result_in, succeed
from hf_ddp_ext import DDPCallback, cli
from hf_ddp_ext.cli import launch
from hf_ddp_ext.runner.script import hooks

SELF_PORTRAIT = """
import atexit, json, sys
print(json.dumps([sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, sorted(dir())]))
print([name for name in ("torch", "transformers", "optuna") if name in sys.modules])
atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
sys.exit(5)
"""


@pytest.mark.parametrize("script", [["tool/main.py"], ["-m", "tool.main"], ["-m", "tool"]])
def test_the_script_sees_what_it_would_under_python(tmp_path, script):
    (tmp_path / "tool").mkdir()
    for name in ("main.py", "__main__.py"):
        (tmp_path / "tool" / name).write_text(SELF_PORTRAIT)
    words = [*script, "--", "--n", "-m", "--join-timeout", "a b", "--help"]
    plain, ours = Command([sys.executable, *words], tmp_path), Command([*HF_DDP, "run", *words], tmp_path)
    assert (plain.wait(), ours.wait()) == (5, 5)
    assert ours.output == plain.output.replace('"__annotations__", ', "")


@pytest.mark.parametrize("script", [["train.py"], ["-m", "train"]])
def test_a_spawned_worker_finds_the_scripts_own_functions(tmp_path, script):
    (tmp_path / "train.py").write_text(
        "import multiprocessing\n"
        "def work():\n    print('the worker is', __name__)\n"
        "if __name__ == '__main__':\n    multiprocessing.get_context('spawn').Process(target=work).start()\n"
    )
    assert "the worker is __mp_main__" in succeed([*HF_DDP, "run", *script], tmp_path)


@pytest.mark.slow
def test_two_ranks_train_as_one_process_does(ranks):
    (ranks.folder / "train.py").write_text(
        "import os\nos.environ['HF_HUB_CACHE'] = 'set-by-the-script'\n"
        "if __name__ == '__main__':\n"
        f"    __import__('runpy').run_path({UNEDITED!r}, run_name='__main__')\n"
        "    from huggingface_hub.constants import HF_HUB_CACHE\n"
        "    assert HF_HUB_CACHE == 'set-by-the-script'\n"
    )
    words = [*TRAINING, "--output_dir=two", "--per_device_train_batch_size=4", "--ddp_hang_timeout=99", "--note=--n"]
    succeed([*HF_DDP, "run", "--nproc-per-node", "2", "train.py", *words], ranks.folder, deadline=400)

    def stock(rank):
        import runpy

        import torch

        sys.argv = [UNEDITED, *TRAINING, "--output_dir=one", "--per_device_train_batch_size=8"]
        runpy.run_path(UNEDITED, run_name="__main__")
        assert b"hf_ddp_ext" not in Path("two/training_args.bin").read_bytes()
        sys.modules["__main__"].Config = transformers.TrainingArguments
        return torch.load("two/training_args.bin", weights_only=False).ddp_hang_timeout

    assert ranks.agreed(stock, 1) == 99
    two, one = result_in(ranks.folder / "two"), result_in(ranks.folder / "one")
    assert two["ranks"] == 2 and two["had_group"] and two["note"] == "--n"
    assert two["loss"] == pytest.approx(one["loss"], abs=1e-6)  # stock would count one of the 9 rows twice


def test_classes_from_before_and_after_take_the_fields_and_users_of_the_package_are_unaffected(ranks):
    def body(rank):
        hooks.install()

        @dataclasses.dataclass
        class Later(transformers.Seq2SeqTrainingArguments):
            extra: int = 1

        for cls in (transformers.TrainingArguments, transformers.Seq2SeqTrainingArguments, Later):
            (args,) = transformers.HfArgumentParser(cls).parse_args_into_dataclasses(["--ddp_may_differ", "seed"])
            copy = dataclasses.replace(args, ddp_hang_timeout=3)
            assert (type(copy), copy.ddp_may_differ, copy.ddp_hang_timeout, copy.world_size) == (cls, ["seed"], 3, 2)
        with pytest.raises(ValueError, match="ddp_hang_timeout must be"):
            Later(ddp_hang_timeout=-1)

        def ours_in(trainer):
            return [each for each in trainer.callback_handler.callbacks if isinstance(each, DDPCallback)]

        own, late = DDPCallback(), transformers.Trainer(toys.Regressor(), toys.arguments())
        assert ours_in(transformers.Trainer(toys.Regressor(), toys.arguments(), callbacks=[own])) == [own]
        assert len(ours_in(late)) == 1
        late.add_callback(own)
        assert ours_in(late) == [own]

    ranks.run(body)


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["missing.py"], {}, "There is no script at 'missing.py'"),
        (["-m", "no_such_package.train"], {}, "There is no module called"),
        (["cfg.json", UNEDITED], {}, "'cfg.json' stands where the Python script should be"),
        (["-m", UNEDITED], {}, "is a file, and not a module's name"),
        (["--nproc-per-node", "2"], {}, "Name a script"),
        (["--nproc-per-nod3", "2", UNEDITED], {}, "Did you mean '--nproc-per-node'"),
        (["--no-python", UNEDITED], {}, "leave out --no-python"),
        (["--nproc-per-node=2", UNEDITED], {"TORCHELASTIC_RUN_ID": "1"}, "each would start a job of its own"),
        (["--nproc-per=2", UNEDITED], {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, "a job of its own"),
    ],
)
def test_wrong_usage(caplog, monkeypatch, words, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["run", *words]) == 2 and message in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [("xml.etre.cElementTree", "'xml.etre'. Did you mean 'xml.etree'?"), ("json.tool.main", "'json.tool.main'.")],
)
def test_a_misspelt_module_gets_one_line(tmp_path, name, message):
    command = Command([*HF_DDP, "run", "-m", name], tmp_path)
    assert (command.wait(), command.output.strip()) == (1, f"There is no module called {message}")


def test_one_process_on_each_host_starts_that_hosts_ranks(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setattr(launch, "start", lambda args, command: (args.nnodes, args.training_script_args) == expected)
    expected = ("2", ["run", "-m", "json.tool", "--r", "--standalone"])
    assert cli.main(["run", "--nnodes", "2", "-m", "json.tool", "--r", "--standalone"])


@pytest.mark.parametrize("backend", ["wandb", "ray"])
def test_another_backend_is_refused_on_several_ranks(ranks, backend):
    def body(rank):
        with pytest.raises(ValueError, match=f"backend='{backend}', each of the 2 ranks.*hf-ddp sweep"):
            toys.searcher().hyperparameter_search(backend=backend)

    ranks.run(body)
