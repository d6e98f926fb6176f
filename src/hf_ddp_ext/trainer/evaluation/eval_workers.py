"""Persistent evaluation workers, whose random state goes on from one evaluation to the next, and across a resume.

With `dataloader_persistent_workers`, Trainer keeps each evaluation loader, and so its sampler's generator too.
"""

from transformers import Trainer

from hf_ddp_ext.distributed.group import Group
from hf_ddp_ext.trainer.checkpoint.resume_state import LoaderState
from hf_ddp_ext.trainer.compat import loaders
from hf_ddp_ext.trainer.compat import state as internals
from hf_ddp_ext.trainer.compat.loaders import Loader
from hf_ddp_ext.trainer.data.random_state import RandomState
from hf_ddp_ext.trainer.data.reading import Reader, end_workers
from hf_ddp_ext.trainer.session import TrainerSession


class EvalWorkers:
    """Follows an indexed loader through one evaluation. Build it before the loader's order is drawn."""

    def __init__(self, trainer: Trainer, loader: Loader) -> None:
        self._session = TrainerSession.of(trainer)
        self._loader = loader
        self._generators = loaders.generators_of(loader)
        self._name = internals.name_of_kept_loader(trainer, loader)
        self._saved: LoaderState | None = None
        if self._name in self._session.eval_loaders_to_resume:
            self._session.eval_loaders_to_resume.remove(self._name)
            self._saved = self._session.eval_loaders[self._name]
            self._session.eval_readers.pop(loader, None)
            with RandomState.preserved():
                self._saved.order.restore(self._generators)

    def reader(self, batches: list[list[int]], group: Group, keeps_examples: bool) -> Reader:
        """Return a reader of these batches, with the workers of the earlier evaluations if they persist."""
        if self._loader in self._session.eval_readers:
            reader, listed = self._session.eval_readers[self._loader]
        else:
            listed = []
            reader = Reader(loaders.rebuild(self._loader, batch_sampler=listed), group, keeps_examples=keeps_examples)
            if reader.is_persistent:
                self._session.eval_readers[self._loader] = (reader, listed)
        if self._saved:
            reader.resume_workers(self._saved.workers)
            with RandomState.preserved():  # an unbroken run would draw no seed for them now
                reader.start_workers()
        listed[:] = batches
        return reader

    def end(self, reader: Reader) -> None:
        """End the workers that the next evaluation will not use."""
        trial = self._session.trial
        is_read_again = reader.is_persistent and self._loader in self._session.eval_readers
        end_workers(reader, trial.cleanup if trial else None, is_read_again)

    def note(self, reader: Reader) -> None:
        """Keep the state after a whole pass, for the next checkpoint."""
        if self._name is not None:
            state = LoaderState(RandomState.capture(self._generators), dict(reader.worker_states))
            self._session.eval_loaders[self._name] = state
