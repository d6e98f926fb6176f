"""Notebooks, and scripts that Jupyter has exported, in place of a script."""

import json
import sys
import traceback

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output

from hf_ddp_ext.errors import SetupError
from hf_ddp_ext.runner.script import notebook
from hf_ddp_ext.runner.script.program import Script
from hf_ddp_ext.runner.script.routes import Routes
from hf_ddp_ext.runner.script.source import Source
from sweeps import command


def write(folder, *cells):
    """The first cell is text, so the first code is in cell 2."""
    path = folder / "train.ipynb"
    nbformat.write(new_notebook(cells=[new_markdown_cell("# It's a title"), *map(new_code_cell, cells)]), path)
    return path


CELLS = [
    "%pip install -q no-such-package\n%matplotlib inline\n%env GREETING=hello\n%cd .",
    "%%capture quiet\nif True:\n    !python -m pip install -U other\nprint('hidden')",
    "%%time\nimport asyncio, json, os, sys\nRATE = 0.1\nclass Config:\n    depth = 1",
    "words = !echo {RATE} $GREETING\n!echo made > made.txt\ndisplay({'shown': RATE})\nawait asyncio.sleep(0)",
    "import matplotlib.pyplot as plt\nplt.plot([1])\nplt.show()",
    "json.dump([RATE, Config.depth, sys.argv[-1], quiet.stdout, plt.get_backend(), __name__], open('seen.json', 'w'))",
]


def test_a_notebook_runs_with_its_magics_and_leaves_only_its_own_files(ranks):
    before = write(ranks.folder, *CELLS).read_bytes()
    (ranks.folder / "home").mkdir()
    env = {"HOME": str(ranks.folder / "home"), "MPLBACKEND": "tkagg", "MPLCONFIGDIR": str(ranks.folder / "plots")}
    output = command(ranks, ["run", "--set=RATE=0.5", "--set=Config.depth=3", "train.ipynb", "-x"], 1, env=env)
    found = json.loads((ranks.folder / "seen.json").read_text())
    assert found == [0.5, 3, "-x", "hidden\n", "agg", "__main__"]
    assert "{'shown': 0.5}" in output
    assert (ranks.folder / "made.txt").read_text().strip() == "made"
    assert (ranks.folder / "train.ipynb").read_bytes() == before
    assert list((ranks.folder / "home").iterdir()) == []


def test_two_ranks_say_once_which_installs_are_skipped(ranks):
    write(ranks.folder, "!pip install no-such-package", "%%bash\nuv pip install nor-this\necho ran")
    output = command(ranks, ["run", "train.ipynb"], 2)
    assert output.count("are skipped:\n  pip install no-such-package\n  uv pip install nor-this") == 1
    assert output.count("no-such-package") == 1
    assert output.count("ran\n") == 2


@pytest.mark.parametrize(
    ("line", "is_skipped"),
    [
        ("pip install a", True),
        ("%conda install -y a", True),
        ("!{sys.executable} -m pip install a", True),
        ("!cd a && PIP_QUIET=1 pip3 -q install -e .", True),
        ("!sudo apt-get -y install git-lfs", True),
        ("!pip list", False),
        ("!echo pip install a", False),
    ],
)
def test_which_lines_are_installs(tmp_path, line, is_skipped):
    assert bool(Source(Script(str(write(tmp_path, line)))).notes()) == is_skipped


@pytest.mark.parametrize(
    ("cell", "error", "line"),
    [
        ("\n\n!echo a \\\n  b\nraise KeyError(1)", "KeyError", 5),
        ("%%time\n\nraise SystemExit(3)", "SystemExit", 3),
        ("%%capture\nraise BaseException", "BaseException", 2),
        ("a = 1\nb = %time int('x')", "ValueError", 2),
    ],
)
def test_an_exception_ends_the_notebook_and_names_its_cell_and_line(ranks, cell, error, line):
    write(ranks.folder, cell, "open('went-on', 'w')")

    def run(rank):
        try:
            Script("train.ipynb").run([])
        except BaseException:
            return traceback.format_exc()

    (text,) = ranks.launch(run, 1).results
    assert f'train.ipynb, cell 2", line {line}, in <module>\n    {cell.splitlines()[-1]}' in text
    assert text.splitlines()[-1].startswith(error)
    assert not (ranks.folder / "went-on").exists()


def test_a_constant_has_its_cell_and_line(ranks):
    write(ranks.folder, "a = 1", "%%time\n\nRATE = 0.1")

    def run(rank):
        routes = Routes(Script("train.ipynb"), {})
        routes.run([])
        return routes.places["RATE"]

    assert ranks.launch(run, 1).results == ["train.ipynb, cell 3, line 3"]


EXPORTED = """\
# In[1]:
get_ipython().system('pip install no-such-package')
get_ipython().run_cell_magic('time', '', 'import json\\nRATE = 0.1\\n')
display(f"rate {RATE}")
"""


def test_an_exported_script(ranks):
    (ranks.folder / "train.py").write_text(EXPORTED)
    output = command(ranks, ["run", "--set=RATE=0.5", "train.py"], 1)
    assert "'rate 0.5'" in output
    assert "are skipped:\n  pip install no-such-package" in output


@pytest.mark.parametrize(
    ("text", "needs_ipython"),
    [
        ("# In[1]:\ndisplay(1)", True),
        ("# In[1]:\ndef display(a): pass\ndisplay(1)", False),
        ("try:\n    get_ipython().config\nexcept NameError:\n    pass", False),
    ],
)
def test_a_script_that_python_can_run_is_no_notebook(tmp_path, text, needs_ipython):
    (tmp_path / "train.py").write_text(text)
    assert Script(str(tmp_path / "train.py")).is_notebook == needs_ipython


def test_the_source_has_the_imports_in_magics_and_in_modules_beside_it(tmp_path):
    (tmp_path / "helper.py").write_text("import peft")
    path = write(tmp_path, "%%capture\nimport torch", "%time import helper")
    assert set(Source(Script(str(path))).imports()) == {"torch", "helper", "peft"}


def test_only_code_is_an_edit(tmp_path):
    before = notebook.code_of(write(tmp_path, "%%time\nRATE = 0.1"))
    cell = new_code_cell("%%time\n# A guess.\nRATE = 0.1", outputs=[new_output("stream", text="out")])
    nbformat.write(new_notebook(cells=[cell]), tmp_path / "train.ipynb")
    assert notebook.code_of(tmp_path / "train.ipynb") == before
    assert notebook.code_of(write(tmp_path, "%%time\nRATE = 0.2")) != before


ODD_CELL = '{"nbformat": 4, "nbformat_minor": 4, "metadata": {}, "cells": [{"cell_type": "Code", "metadata": {}}]}'


@pytest.mark.parametrize("text", ["", "[]", '{"nbformat": 4.0}', '{"nbformat": 4, "nbformat_minor": 4}', ODD_CELL])
def test_a_file_that_is_no_notebook_is_refused(tmp_path, text):
    (tmp_path / "train.ipynb").write_text(text)
    with pytest.raises(SetupError, match="cannot be read as a notebook"):
        Script(str(tmp_path / "train.ipynb")).check()


def test_a_syntax_error_is_found_before_any_cell_runs(tmp_path):
    with pytest.raises(SetupError, match="cell 3, line 2 is not valid Python"):
        Script(str(write(tmp_path, "a = 1", "b = 1\nc = = 2"))).check()


def test_without_the_extra_it_says_what_to_install(tmp_path, monkeypatch):
    path = write(tmp_path, "a = 1")
    monkeypatch.setitem(sys.modules, "IPython", None)
    with pytest.raises(SetupError, match=r"pip install 'hf_ddp_ext\[notebooks\]'"):
        Script(str(path)).check()
