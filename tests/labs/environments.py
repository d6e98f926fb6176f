"""Virtual environments for frameworks whose pins do not agree with ours, or with each other's."""

import importlib.metadata
import subprocess
import sys
import sysconfig
from pathlib import Path

import tomlkit
from filelock import FileLock
from packaging.requirements import Requirement

import lab
from commands import PROJECT

ROOT = lab.LABS / "frameworks"
UV = [sys.executable, "-m", "uv", "--quiet"]
# Their published builds are for CUDA, so they are installed only where a lab names them.
LEFT_OUT = {"torch", "torchvision", "triton", "xformers"}


def python_with(name, *packages):
    """Return the interpreter of an environment with these packages, this checkout, and this interpreter's torch."""
    lab.need_modules("uv")
    folder = ROOT / name
    python = folder / "bin" / "python"
    ours = tomlkit.parse((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = "\n".join([*packages, *ours, *_needs_of("torch")])
    left_out = LEFT_OUT - {Requirement(each).name for each in packages}
    stamp = folder / "installed-for"
    with FileLock(ROOT / f"{name}.lock"):
        if not stamp.exists() or stamp.read_text() != wanted:
            subprocess.run([*UV, "venv", "--allow-existing", "--python", sys.executable, folder], check=True)
            (folder / "left-out").write_text("\n".join(left_out))
            install = [*UV, "pip", "install", "--python", python, "--excludes", "left-out", "-r", "-"]
            subprocess.run(install, cwd=folder, input=wanted, text=True, check=True)
            # LLaMA-Factory imports torchaudio, whose native part needs CUDA. torchaudio loads without that part.
            for library in folder.glob("lib/*/site-packages/torchaudio/lib/*.so"):
                library.unlink()
            stamp.write_text(wanted)
        _lend(folder)
    return python


def _needs_of(package):
    needs = map(Requirement, importlib.metadata.requires(package))
    return [str(each) for each in needs if not each.marker or each.marker.evaluate({"extra": ""})]


def _lend(folder):
    """The links to torch lie outside site-packages, so that no installer removes a file through them."""
    torch = importlib.metadata.distribution("torch")
    lent = folder / "lent"
    lent.mkdir(exist_ok=True)
    for name in {file.parts[0] for file in torch.files} - {".."}:
        link, target = lent / name, Path(torch.locate_file(name)).resolve()
        if link.resolve() != target:  # another lab may be importing through it
            link.unlink(missing_ok=True)
            link.symlink_to(target)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    (site / "lent.pth").write_text(f"{lent.resolve()}\n{PROJECT / 'src'}\n")
