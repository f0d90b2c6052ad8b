"""Saving: each rank writes its share of a sharded checkpoint, now or in the background."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import lru_cache, partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from optimus_lightning.model.parts import part_of
from optimus_lightning.parallel.checkpoint.folder import remove
from optimus_lightning.parallel.checkpoint.saving import Save, collect
from optimus_lightning.parallel.consensus import together
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.strategy.provenance import describe_models, processor_files
from optimus_lightning.strategy.resuming import OURS, Resuming

_MOST_SAVES = 2  # a top-k checkpoint and last.ckpt; each holds a copy of the rank's share


@lru_cache(maxsize=4)
def _own_group(world: dist.ProcessGroup, timeout: timedelta | None) -> dist.ProcessGroup:
    """The thread's collectives come in no fixed order with those of training, so they share no group."""
    return dist.new_group(backend="gloo", timeout=timeout)


class _Background:
    """Writes checkpoints in a thread, in order, while training goes on.

    All ranks make the same calls, and a save fails on all of them, so all raise in the same call.
    """

    def __init__(self, timeout: timedelta | None) -> None:
        self._group = _own_group(dist.group.WORLD, timeout)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optimus-save")
        self._saves: deque[tuple[int, Future[None]]] = deque()
        self._others: list[Future[None]] = []

    def make_room(self, step: int) -> None:
        """Wait for the saves of earlier steps."""
        while self._saves and (self._saves[0][0] != step or len(self._saves) >= _MOST_SAVES):
            self._saves.popleft()[1].result()

    def write(self, save: Save, step: int) -> None:
        self._saves.append((step, self._thread.submit(save.write, self._group)))

    def then(self, function: Callable[[], None]) -> None:
        """Call it after the saves so far, unless one of them fails. Its error is raised by ``close``."""
        self._others = [other for other in self._others if not other.done() or other.exception()]
        saves = [save for _, save in self._saves]
        self._others.append(self._thread.submit(lambda: None if any(map(Future.exception, saves)) else function()))

    def close(self) -> None:
        self._thread.shutdown()
        for future in (*(save for _, save in self._saves), *self._others):
            future.result()


class Checkpointing(Resuming):
    _background: _Background | None = None
    _processor: dict[str, bytes] | None = None
    _fitting = False

    def full_state_dict(self) -> dict[str, Any]:
        """The unsplit weights, on the CPU. All ranks must call it. Rank 0 gets them, and the others get ``{}``."""
        return self._engine.residency.full_state_dict()

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        # Lightning's own getter stores its default, which could then not be told from a user's plugin.
        return self._checkpoint_io or TorchCheckpointIO()

    @checkpoint_io.setter
    @override
    def checkpoint_io(self, io: CheckpointIO) -> None:
        self._checkpoint_io = io

    @override
    def setup_environment(self) -> None:
        io, trainer = self._checkpoint_io, self._module.trainer
        if io is not None and (type(io) is not AsyncCheckpointIO or io.checkpoint_io is not None):
            raise OptimusError(
                f"strategy='optimus' writes sharded checkpoints itself, so it cannot use {type(io).__name__}. The only "
                "checkpoint plugin that it takes is AsyncCheckpointIO(), without arguments. For other storage, pass an "
                "fsspec path. For a single file, use `optimus export`."
            )
        if io is not None and any(
            isinstance(callback, ModelCheckpoint) and callback.save_last == "link"
            for callback in trainer.checkpoint_callbacks
        ):
            raise OptimusError(
                "With AsyncCheckpointIO, save_last='link' would point to a checkpoint that is not complete yet. "
                "Use save_last=True."
            )
        self._processor, self._fitting = None, trainer.state.fn == TrainerFn.FITTING
        super().setup_environment()

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        result = super().optimizer_step(optimizer, closure, model, **kwargs)
        self._position.note_step(self._module.trainer)
        return result

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        """All keys, with meta tensors for other ranks' weights, and one tensor for all names of a tied weight."""
        engine = self._engine
        engine.gradients.await_weights()
        engine.residency.share_buffers()
        split = {w.name: (w.part, w.parameter) for w in engine.residency.weights if part_of(w.parameter).split}
        with engine.residency.replaced(collect(split, engine.groups.host_world)):
            state = self._module.state_dict(keep_vars=True)
        detached: dict[int, tuple[Tensor, Tensor]] = {}
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = detached.setdefault(id(value), (value, value.detach()))[1]
        return state

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        index = self.optimizers.index(getattr(optimizer, "_optimizer", optimizer))
        return self._local_optimizers[index].state_dict(self._parameter_names(), self._engine.groups.host_world)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise OptimusError("strategy='optimus' takes no storage_options. Configure the file system through fsspec.")
        trainer, group = self._module.trainer, self._engine.groups.host_world
        # Nothing would wait for a save that starts after the fit has ended.
        if self._checkpoint_io is None or not self._fitting or trainer.interrupted:
            self._finish_saving()
            self._prepare(checkpoint, filepath).write(group)
        else:
            self._background = self._background or _Background(self._timeout)
            self._background.make_room(trainer.global_step)
            save = self._prepare(checkpoint, filepath)
            save.detach(group)
            self._background.write(save, trainer.global_step)
        self._profiler = None

    def _prepare(self, checkpoint: dict[str, Any], path: Any) -> Save:
        module, trainer, group = self._module, self._module.trainer, self._engine.groups.host_world
        parameters = dict(module.named_parameters(remove_duplicate=False))
        with together(group):
            ours: dict[str, Any] = {"seed": self._seed, "position": self._position.shared(trainer)}
            own = self._position.own(trainer) if "optimizer_states" in checkpoint else {}
            if self.is_global_zero:
                trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
                ours |= {"models": describe_models(module), "trained": trained}
                if self._processor is None:
                    self._processor = processor_files(module, trainer.datamodule)  # type: ignore[attr-defined]
        unshared = checkpoint.get("state_dict", {}).keys() - parameters.keys()
        return Save(path, checkpoint | {OURS: ours}, own, self._processor or {}, unshared, group)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and self._background is not None:
            self._background.then(partial(remove, filepath))  # its successor must be complete first
        elif self.is_global_zero:
            remove(filepath)

    def _finish_saving(self) -> None:
        """Wait until every asynchronous save is complete, and raise if one failed."""
        background, self._background = self._background, None
        if background is not None:
            background.close()

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._finish_saving()
        return super().load_checkpoint(checkpoint_path, weights_only)

    @override
    def teardown(self) -> None:
        self._fitting = False
        try:
            self._finish_saving()
        except Exception as error:
            if not self._module.trainer.interrupted:
                raise
            rank_zero_warn(str(error))  # it must not hide the error that ends the run
        super().teardown()
