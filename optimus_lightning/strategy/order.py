"""Whether the batches of a window may overlap, which moves the second half of a step past later batches and hooks."""

import dis
import inspect
from typing import Any

import lightning.pytorch as pl
from torchmetrics import Metric

from optimus_lightning import internals
from optimus_lightning.internals import tree_leaves
from optimus_lightning.model.modes import Modes
from optimus_lightning.model.state import LIBRARIES, Changes, Snapshot, containers_in, package_of
from optimus_lightning.strategy.hooks import is_users

_BACKWARD = ("on_before_backward", "on_after_backward")


class ModuleWatch:
    """The attributes of a LightningModule and of its submodules, as they were when it was made."""

    def __init__(self, root: pl.LightningModule, modes: Modes) -> None:
        self._modules = [module for module in root.modules() if not isinstance(module, Metric)]
        shared = [(name, value) for name, value in vars(type(root)).items() if isinstance(value, list | dict)]
        roots = [*enumerate(self._modules), ("buffers", internals.buffers(root)), *shared]
        self.snapshot = Snapshot(containers_in(roots))
        self._modes, self._mode, self._versions = modes, modes.read(), self._read_versions()

    def changed(self, by_step: bool) -> bool:
        """What a library's module stores during its own forward, such as Qwen-VL's position offsets, does not count."""
        changes: Changes = self.snapshot.changes()
        owners = (self._modules[name] if isinstance(name, int) else None for (name, _), *_ in changes)
        counted = (not by_step or owner is None or package_of(type(owner)) not in LIBRARIES for owner in owners)
        return any(counted) or self._modes.read() != self._mode or self._read_versions() != self._versions

    def _read_versions(self) -> list[int]:
        return [internals.version(tensor) for tensor in self.snapshot.tensors if not tensor.is_inference()]


def needs_results(trainer: pl.Trainer) -> str | None:
    """Which hook uses a batch's output, loss or gradients, which an overlapped batch does not have yet."""
    owners: list[tuple[Any, int]] = [(trainer.lightning_module, 0), *((each, 2) for each in trainer.callbacks)]  # type: ignore[attr-defined]
    for owner, place in owners:
        if _uses(owner.on_train_batch_end, place):
            return f"{type(owner).__name__}.on_train_batch_end reads its outputs"
        if hook := next((name for name in _BACKWARD if is_users(getattr(owner, name))), None):
            return f"{type(owner).__name__} has {hook}"
    return None


def _uses(hook: Any, place: int) -> bool:
    """Whether the code of a function ever loads the argument at ``place``."""
    code = getattr(function := inspect.unwrap(getattr(hook, "__func__", hook)), "__code__", None)
    if code is None or "locals" in code.co_names:
        return True
    place += inspect.ismethod(hook)
    variadic = code.co_argcount + code.co_kwonlyargcount
    name = code.co_varnames[place if place < code.co_argcount else min(variadic, len(code.co_varnames) - 1)]
    loaded = (step.argval for step in dis.get_instructions(function) if step.opname.startswith("LOAD_FAST"))
    return name in code.co_cellvars or name in tree_leaves(list(loaded))
