"""Python stacks in the form that a report shows."""

import functools
import itertools
import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

Frame = tuple[str, int, str]

_USER_FRAMES = 8
_LIBRARY_FRAMES = 3
_COLLECTIVE_FILES = ("distributed_c10d.py", "c10d_logger.py")


@functools.cache
def _library_roots() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), str(Path(__file__).parent.parent), "<frozen")


def _is_library(path: str) -> bool:
    return path.startswith(_library_roots()) or "site-packages" in path


def called(frames: list[Frame]) -> str | None:
    """Return the library function that the user's innermost frame had called."""
    library = list(itertools.takewhile(lambda frame: _is_library(frame[0]), frames))
    return next((function for _, _, function in reversed(library) if function != "wrapper"), None)


def describe(frames: Iterable[Frame]) -> list[str]:
    """From frames that come innermost first: the user's, then the library calls that they led to."""
    user: list[str] = []
    library: list[str] = []
    for path, line, function in frames:
        text = f"{function} ({path}:{line})"
        if not _is_library(path):
            user.append(text)
        elif not user:
            library.append(f"in library code: {text}")
    return user[:_USER_FRAMES] + library[:_LIBRARY_FRAMES]


def of_frame(frame: FrameType | None) -> list[Frame]:
    frames = []
    while frame is not None:
        frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def of_dump(text: str, thread_id: int) -> list[Frame]:
    """One thread's frames from faulthandler's latest output."""
    blocks = re.findall(r'hread (0x[0-9a-f]+)[^\n]*\n((?:  File ".*\n?)+)', text)
    block = next((body for ident, body in reversed(blocks) if int(ident, 16) == thread_id), "")
    return [(path, int(line), name) for path, line, name in re.findall(r'File "(.*)", line (\d+) in (.*)', block)]


def collective_in(frames: list[Frame]) -> str | None:
    """The torch.distributed function that a thread is blocked in, if any."""
    if frames and frames[0][0].endswith(_COLLECTIVE_FILES):
        return f"torch.distributed.{frames[0][2]}"
    return None
