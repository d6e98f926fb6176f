"""The exceptions that a user may catch. Each message names the cause and the remedy."""

from typing import Any

PREEMPTED_EXIT_CODE = 143


class SetupError(ValueError):
    """Settings that cannot work, found before anyone waits."""


class SweepFileError(SetupError):
    """The sweep file cannot be used."""


class UnsupportedVersion(RuntimeError):
    """A private part of torch, transformers or accelerate is not as this release knows it."""


class JoinError(RuntimeError):
    """The ranks of the job cannot come together."""


class DifferentOperations(RuntimeError):
    """The ranks have met in different collective operations. It is raised on all of them."""


class RankFailure(RuntimeError):
    """Raised on the ranks that did not fail themselves. It is also an instance of the original error's type."""

    report: Any
    """The `monitor.report.Report` of the first cause."""

    def __str__(self) -> str:
        return str(self.args[0])

    def __reduce__(self) -> tuple[object, ...]:
        return self.report.as_exception, ()


class Preempted(SystemExit):
    """Raised on all ranks together when a SIGTERM has been acted on, and in an objective that it interrupts."""

    def __init__(self) -> None:
        super().__init__(PREEMPTED_EXIT_CODE)


class SearchRefused(ValueError):
    """The search cannot give a true result. It ends the search whatever `catch` says."""


class StudyRefused(SearchRefused):
    """The call does not fit its study. The trial that found this out is not at fault, and runs again later."""


class StorageError(OSError):
    """The study's file has vanished, or its disk is full."""


class DamagedJournal(ValueError):
    """A line of a study's journal is neither a record nor a part of one."""
