"""datasets saves shards in spawned workers, whose writes must be undone like any other."""

import textwrap

import datasets

import sweeps

SAVE = """
import datasets
for name in ("mine", "new"):
    datasets.Dataset.from_dict({"text": ["the probe's"]}).save_to_disk(name, num_proc=1)
"""


def test_shards_that_workers_have_saved_are_undone(ranks):
    datasets.Dataset.from_dict({"text": ["the user's"]}).save_to_disk(ranks.folder / "mine")
    body = textwrap.indent(sweeps.HEAD + SAVE + sweeps.TRAIN, "    ")
    (ranks.folder / "train.py").write_text(f"if __name__ == '__main__':{body}")
    sweeps.command(ranks, ["tune", "--dry-run", "train.py"], 1)
    assert datasets.load_from_disk(ranks.folder / "mine")[0] == {"text": "the user's"}
    assert not (ranks.folder / "new").exists()
