"""Resuming: each rank reads its own part of a checkpoint, and nothing changes until all ranks have theirs.

Lightning opens the checkpoint before ``setup``, as under DDP, so that callbacks get their state at the usual time and
``weights_only=`` is passed on. Its tensors wait until ``setup`` has cut the model.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from typing_extensions import override

from optimus_lightning.model.parts import Part, part_of
from optimus_lightning.parallel.checkpoint.folder import FORMAT_KEY, unreadable
from optimus_lightning.parallel.checkpoint.loading import Saved
from optimus_lightning.parallel.checkpoint.saving import RANKS
from optimus_lightning.parallel.checkpoint.skeleton import NAMES, map_tensors
from optimus_lightning.parallel.consensus import together
from optimus_lightning.parallel.groups import host_world
from optimus_lightning.parallel.tensor.guards import knowingly
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.strategy.base import EngineStrategy
from optimus_lightning.strategy.position import Position, describe_loading, shuffle_once

OURS = "optimus"  # in a checkpoint: what this strategy adds
_PLACE = "optimus_place_1"  # in a checkpoint: what KeepPlace adds, with its version


class Resuming(EngineStrategy):
    _position: Position
    _saved: Saved | None = None
    _awaiting_setup = False
    _pending: tuple[Mapping[str, Any], bool] | None = None  # a checkpoint whose weights are to come, and `strict`

    @override
    def setup_environment(self) -> None:
        self._awaiting_setup, self._saved, self._pending = True, None, None
        if self._module.trainer.state.fn == TrainerFn.FITTING or not hasattr(self, "_position"):
            self._position = Position()
        super().setup_environment()

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        with together(host_world(self._timeout)):
            saved = Saved(checkpoint_path, weights_only is not False, verify=self.is_global_zero)
            if self._resumes_fit and "optimizer_states" not in saved.checkpoint:
                raise unreadable(checkpoint_path, "it holds only weights (save_weights_only), and fit() needs the rest")
        self._saved = saved
        return saved.checkpoint

    @property
    def _resumes_fit(self) -> bool:
        return self._module.trainer.state.fn == TrainerFn.FITTING

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._pending = (checkpoint, strict)
        if not self._awaiting_setup:
            self._restore_weights()

    def _restore_weights(self) -> None:
        """Load the checkpoint that Lightning has opened, if any, into the model that ``setup`` has just cut."""
        pending, self._pending, self._awaiting_setup = self._pending, None, False
        if pending is None:
            return
        (checkpoint, strict), saved, self._saved = pending, self._saved, None
        absent = {name for name, p in self._module.named_parameters(remove_duplicate=False) if p.is_meta}
        with together(self._engine.groups.host_world):
            part: dict[str, Any] = {"state_dict": copy(checkpoint["state_dict"])}
            if mismatch := _mismatch(self._module, part["state_dict"], strict):
                raise unreadable(saved.location if saved else "the checkpoint", mismatch)
            elsewhere = {name: part["state_dict"].pop(name).to("meta") for name in absent & part["state_dict"].keys()}
            if self._resumes_fit:
                foreign = absent | {name for name, own in self._updated_parts().items() if own.own_shape == (0,)}
                part["optimizer_states"] = [_without(one, foreign) for one in checkpoint.get("optimizer_states", ())]
            part = self._read_own(part, saved)
        with together(self._engine.groups.host_world):
            part["state_dict"].update(elsewhere)
            self._module.load_state_dict(part["state_dict"], strict=strict)
            if self._resumes_fit and isinstance(checkpoint, dict):
                # Lightning restores the loops and the optimizers from this same dictionary, after on_fit_start.
                checkpoint["optimizer_states"] = part["optimizer_states"]
                self._rewind(checkpoint)

    def _updated_parts(self) -> dict[str, Part]:
        names = self._parameter_names()
        return {names[id(p)]: part for local in self._local_optimizers for p, part in local.parts.items()}

    def _read_own(self, checkpoint: Mapping[str, Any], saved: Saved | None) -> dict[str, Any]:
        """What this rank keeps of the checkpoint's tensors. Those that it cuts are held whole only one at a time."""
        weights, parameters = checkpoint["state_dict"], self._module.named_parameters(remove_duplicate=False)
        found = [(weights.get(name), part_of(p)) for name, p in parameters if part_of(p).split]
        for optimizer in checkpoint.get("optimizer_states", ()):
            parts, names = self._updated_parts(), optimizer.get(NAMES, {})
            for index, entry in optimizer["state"].items():
                found += [(value, parts[names[index]]) for value in entry.values() if names.get(index) in parts]
        cuts = {id(t): part for t, part in found if isinstance(t, Tensor) and t.ndim and t.shape == part.shape}

        def read(name: str, tensor: Tensor) -> Tensor:
            whole = saved.read(name, tensor) if saved else tensor
            return cuts[id(tensor)].take(whole) if id(tensor) in cuts else whole

        return map_tensors(checkpoint, read)

    def _rewind(self, checkpoint: dict[str, Any]) -> None:
        ours, ranks = checkpoint.get(OURS, {}), checkpoint.get(RANKS, ())
        self._seed = ours.get("seed", self._seed)
        if loop := checkpoint.get("loops", {}).get("fit_loop"):
            own = ranks[self.global_rank] if self.global_rank < len(ranks) else {}
            if ranks and len(ranks) != self.world_size:  # this rank's loader may have been another replica's
                own = {key: value for key, value in own.items() if key != "loaders"}
            rewound = self._position.rewind(loop, checkpoint["global_step"], ours.get("position"), own)
            checkpoint["loops"] = checkpoint["loops"] | {"fit_loop": rewound}

    def _parameter_names(self) -> dict[int, str]:
        return {id(weight.parameter): weight.name for weight in self._engine.residency.weights}

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        trainer, names = self._module.trainer, self._parameter_names()
        sharded = OURS in checkpoint and FORMAT_KEY not in checkpoint
        absent = {weight.name for weight in self._engine.residency.weights if weight.parameter.is_meta}
        with together(self._engine.groups.host_world):
            for local, saved in zip(self._local_optimizers, checkpoint["optimizer_states"], strict=False):
                try:
                    state = _without(local.fitted(saved, names), absent)
                    if checkpoint.get("lr_schedulers"):
                        _check_groups(len(saved["param_groups"]), len(state["param_groups"]))
                except OptimusError as error:
                    raise OptimusError(f"Cannot resume {trainer.ckpt_path}: {error}.") from None
                # A single file's tensors are views of it, which training must not depend on.
                local.load_state_dict(state if sharded else tree_map_only(Tensor, Tensor.clone, state))

    @override
    def process_dataloader(self, dataloader: object) -> object:
        if self._module.trainer.fit_loop._combined_loader is None and not self._module.trainer.sanity_checking:
            self._position.note_loader(dataloader)
        shuffle_once(dataloader)
        return dataloader

    @override
    def on_train_start(self) -> None:
        with together(self._engine.groups.host_world):
            self._position.start(self._module.trainer)


class KeepPlace(pl.Callback):
    """Gives other strategies the resuming of ``OptimusStrategy``.

    Lightning alone ends an epoch that ``max_steps`` cut short, and counts batches whatever their size has become.
    """

    def __init__(self) -> None:
        self._position = Position()

    @classmethod
    def attach(cls, trainer: Any) -> None:
        if not isinstance(trainer.strategy, Resuming) and not any(isinstance(each, cls) for each in trainer.callbacks):
            trainer.callbacks = [*trainer.callbacks, cls()]

    @override
    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_PLACE] = self._position.shared(trainer) or {"loading": describe_loading(trainer)}

    @override
    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING and (loops := checkpoint.get("loops")):
            place = checkpoint.get(_PLACE) or checkpoint.get(OURS, {}).get("position")
            loops["fit_loop"] = self._position.rewind(loops["fit_loop"], checkpoint["global_step"], place, {})

    @override
    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        position, self._position = self._position, Position()
        position.start(trainer)


def _without(optimizer: Mapping[str, Any], absent: set[str]) -> dict[str, Any]:
    names = optimizer.get(NAMES, {})
    return {**optimizer, "state": {i: entry for i, entry in optimizer["state"].items() if names.get(i) not in absent}}


def _check_groups(saved: int, ours: int) -> None:
    if saved != ours:
        raise OptimusError(
            f"its learning-rate scheduler has state for {saved} parameter groups, but this optimizer has {ours}. "
            "Put newly trained parameters into the existing groups"
        )


def _mismatch(module: nn.Module, saved: Mapping[str, Any], strict: bool) -> str | None:
    """What ``load_state_dict`` would complain of, but only after it has loaded the rest."""
    if any(map(_customises_loading, module.modules())):
        return None
    with knowingly():
        ours = module.state_dict(keep_vars=True)
    for name in (name for name in ours if name in saved and isinstance(ours[name], Tensor)):
        if (shape := part_of(ours[name]).shape) != saved[name].shape:
            return f"its {name} has shape {list(saved[name].shape)}, but the model's has {list(shape)}"
    for names, what in ((ours.keys() - saved.keys(), "it lacks"), (saved.keys() - ours.keys(), "the model lacks")):
        if strict and names:
            return f"{what} {min(names)} ({len(names)} such keys in all). strict_loading = False would allow that"
    return None


def _customises_loading(module: nn.Module) -> bool:
    methods = (type(module).load_state_dict, type(module)._load_from_state_dict)
    hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
    return bool(hooks) or any(not method.__module__.startswith("torch.nn.") for method in methods)
