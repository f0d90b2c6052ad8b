"""Saving: all ranks write a checkpoint together, now or in the background."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn

from optimus_lightning.checkpoint.folder import remove
from optimus_lightning.checkpoint.provenance import describe_models, processor_files
from optimus_lightning.checkpoint.saving import OURS, Join, Save
from optimus_lightning.distributed.consensus import gather_objects, together
from optimus_lightning.distributed.groups import group_of, host_world
from optimus_lightning.errors import OptimusError
from optimus_lightning.internals import keystr, tree_leaves_with_path
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.watched import RemoteParameter, swap
from optimus_lightning.strategy.packages import AsyncPlugins, ModelCheckpoints
from optimus_lightning.strategy.position import Position

_MOST_SAVES = 2  # a top-k checkpoint and last.ckpt; each holds a copy of the rank's share


class _Background:
    """Writes checkpoints in a thread, in order, while training goes on.

    All ranks make the same calls, and a save fails on all of them, so all raise in the same call.
    """

    def __init__(self, timeout: timedelta | None) -> None:
        # The thread's collectives come in no fixed order with those of training, so they share no group.
        self._group = group_of(tuple(range(dist.get_world_size())), "gloo", timeout, "saving")
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="optimus-save")
        self._saves: deque[tuple[int, Future[None]]] = deque()
        self._others: list[Future[None]] = []

    def await_earlier(self, step: int) -> None:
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


class Saver:
    """Writes the checkpoints of one run of the Trainer, and those that follow it.

    Attributes:
        plugin: The user's own ``CheckpointIO``, which gets whole checkpoints on rank 0.
        fitting: Whether something will wait for a save in the background.
    """

    def __init__(self, trainer: Any, io: Any, sharded: bool | None, timeout: timedelta | None) -> None:
        self._trainer, self._sharded, self._timeout = trainer, sharded, timeout
        self._asynchronous = type(io) in AsyncPlugins and io.checkpoint_io is None
        self.plugin, self.fitting = None if self._asynchronous else io, trainer.state.fn == "fit"
        self._background: _Background | None = None
        self._processor: dict[str, bytes] | None = None
        self._announced = sharded is True
        if self.plugin is not None and sharded:
            cause = f"sharded_checkpoints=True writes folders itself, so it cannot use {type(io).__name__}."
            raise OptimusError(f"{cause} Leave one of them out. For other storage, pass an fsspec path.")
        savers = (callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoints))
        if self._asynchronous and any(saver.save_last == "link" for saver in savers):
            cause = "With AsyncCheckpointIO, save_last='link' would point to a checkpoint that is not complete yet."
            raise OptimusError(f"{cause} Use save_last=True.")

    def save(
        self, checkpoint: dict[str, Any], path: Any, options: Any, position: Position, ours: dict, own: dict
    ) -> None:
        """``ours`` is what the run adds for all ranks, and ``own`` what it adds for this one."""
        trainer, group = self._trainer, host_world(self._timeout)
        # Nothing would wait for a save that starts after the fit has ended.
        if not (self._asynchronous and self.fitting) or trainer.interrupted:
            self.finish()
        else:
            self._background = self._background or _Background(self._timeout)
            self._background.await_earlier(trainer.global_step)
        with together(group):
            if options is not None and self.plugin is None:
                raise OptimusError("storage_options= needs a CheckpointIO plugin that takes them. Or configure fsspec.")
            ours = ours | {"position": position.shared(trainer)} | (self._describe() if trainer.is_global_zero else {})
            own = own | (position.own(trainer) if "optimizer_states" in checkpoint else {})
        parameters = dict(trainer.lightning_module.named_parameters(remove_duplicate=False))
        unshared = checkpoint.get("state_dict", {}).keys() - parameters.keys()
        writer = self.plugin and (lambda whole: self.plugin.save_checkpoint(whole, path, options))
        save = Save(path, checkpoint | {OURS: ours}, own, self._processor or {}, unshared, group, self._sharded, writer)
        if save.sharded and not self._announced:
            self._announced = True
            rank_zero_info(f"Optimus: {path} is a sharded folder. `optimus export` turns it into a single file.")
        if self._background is None:
            save.write(group)
        else:
            save.detach(group)
            self._background.write(save, trainer.global_step)

    def remove(self, path: Any) -> None:
        if self.plugin is not None:
            self.plugin.remove_checkpoint(path)
        elif self._background is not None:
            self._background.then(partial(remove, path))  # its successor must be complete first
        else:
            remove(path)

    def finish(self) -> None:
        """Wait until every asynchronous save is complete, and raise if one failed."""
        background, self._background = self._background, None
        if background is not None:
            background.close()

    def _describe(self) -> dict[str, Any]:
        """What an export needs."""
        module = self._trainer.lightning_module
        if self._processor is None:
            self._processor = processor_files(module, self._trainer.datamodule)
        trained = [name for name, p in module.named_parameters(remove_duplicate=False) if p.requires_grad]
        return {"models": describe_models(module), "trained": trained}


def differs_by_rank(states: dict[str, Any], group: dist.ProcessGroup) -> bool:
    """Whether the tensors in the callbacks' states do."""
    found = ((path, leaf) for path, leaf in tree_leaves_with_path(states) if isinstance(leaf, Tensor))
    own = [(keystr(path), leaf.shape, leaf.is_meta or float(leaf.double().nan_to_num().sum())) for path, leaf in found]
    return any(theirs != own for theirs in gather_objects(own, group))


def guard_saving(root: nn.Module) -> None:
    """``save_pretrained`` replaces a folder's files before it reads a weight, so it must raise first."""
    for model in (module for module in root.modules() if hasattr(type(module), "save_pretrained")):
        vars(model)["save_pretrained"] = partial(_save_if_whole, model)


def unguard_saving(root: nn.Module) -> None:
    for module in root.modules():
        if getattr(vars(module).get("save_pretrained"), "func", None) is _save_if_whole:
            del vars(module)["save_pretrained"]


def _save_if_whole(model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict") is None:
        model.state_dict()
    return type(model).save_pretrained(model, *args, **kwargs)


def spread_state_dict(module: nn.Module, group: dist.ProcessGroup, join: Join) -> dict[str, Any]:
    """All keys, with meta tensors for other ranks' weights, and one tensor for all names of a tied weight."""
    parameters = dict(module.named_parameters())
    split = {name: (part_of(p), p) for name, p in parameters.items() if part_of(p).split}
    if not all(gather_objects(bool(split) or any(p.is_meta for p in parameters.values()), group)):
        wholes = {name: RemoteParameter.meta(parameters[name]) for name in split}  # a rank has the whole model
    else:
        wholes = join(split, group)
    for name, whole in wholes.items():
        swap(parameters[name], whole)
    try:
        with RemoteParameter.tolerated():
            state = module.state_dict()
    finally:
        for name, whole in wholes.items():
            swap(parameters[name], whole)
    first: dict[Any, Tensor] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if isinstance(state.get(name), Tensor) and state[name].dtype == parameter.dtype:
            state[name] = first.setdefault(parameter, state[name])
    return state
