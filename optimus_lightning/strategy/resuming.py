"""Resuming: each rank reads its own part of a checkpoint, and nothing changes until all ranks have theirs.

Lightning opens the checkpoint before ``setup``, as under DDP, so that callbacks get their state at the usual time and
``weights_only=`` is passed on. Its tensors wait until ``setup`` has cut the model.
"""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from optimus_lightning import internals
from optimus_lightning.checkpoint.folder import FORMAT_KEY, unreadable
from optimus_lightning.checkpoint.loading import Saved
from optimus_lightning.checkpoint.saving import OURS, RANKS
from optimus_lightning.checkpoint.tensors import NAMES, map_tensors
from optimus_lightning.distributed.consensus import together
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part, part_of
from optimus_lightning.model.watched import RemoteParameter
from optimus_lightning.strategy.hooks import user_hooks
from optimus_lightning.strategy.optimizers import LocalOptimizer
from optimus_lightning.strategy.position import Position, describe_loading

_PLACE = "optimus_place_1"  # in a checkpoint: what KeepPlace adds, with its version


class Resumer:
    """Restores a checkpoint under whatever plan a run has. ``seed`` is that of the run which saved it."""

    def __init__(self, trainer: Any, position: Position, group: ProcessGroup) -> None:
        self._trainer, self._module, self._position, self._group = trainer, trainer.lightning_module, position, group
        self._fits = trainer.state.fn == TrainerFn.FITTING
        self._saved: Saved | None = None
        self._pending: tuple[Mapping[str, Any], bool] | None = None  # a checkpoint that is still to come, and `strict`
        self._has_weights = False
        self.seed: int | None = None

    def open(self, path: Any, weights_only: bool | None, plugin: Any) -> dict[str, Any]:
        with together(self._group):
            saved = self._saved = None if plugin else Saved(path, weights_only is not False, self._group.rank() == 0)
            checkpoint = saved.checkpoint if saved else plugin.load_checkpoint(path, weights_only=weights_only)
            if self._fits and "optimizer_states" not in checkpoint:
                raise unreadable(path, "it holds only weights (save_weights_only), and fit() needs the rest")
            if saved is not None and self._has_hooks():
                checkpoint["state_dict"] = saved.fetch({"state_dict": checkpoint["state_dict"]})["state_dict"]
        if self._fits and (count := checkpoint.get(OURS, {}).get("stages", {}).get("ranks")):
            checkpoint["callbacks"] = checkpoint[RANKS][self._group.rank() % count]["callbacks"]
        return checkpoint

    def load_weights(self, checkpoint: Mapping[str, Any], strict: bool) -> None:
        """They wait for the cut, unless a hook is about to work with them."""
        self._pending, self._has_weights = (checkpoint, strict), False
        if self._has_hooks():
            self._restore(checkpoint, strict, None)
            self._has_weights = True

    def finish(self, optimizers: Sequence[LocalOptimizer], stages: dict[str, Any]) -> None:
        """Load the checkpoint that Lightning has opened, if any, into the model that ``setup`` has just cut."""
        if self._pending is None:
            return
        (checkpoint, strict), self._pending = self._pending, None
        if self._fits and (theirs := checkpoint.get(OURS, {}).get("stages", stages))["cut"] != stages["cut"]:
            raise OptimusError(
                f"Cannot resume {self._trainer.ckpt_path}: a callback kept its state by stage, as it tested is_meta. "
                f"Resume with {theirs['plan']}."
            )
        self._restore(checkpoint, strict, optimizers if self._fits else None)
        self._saved = None

    def load_optimizers(self, checkpoint: Mapping[str, Any], optimizers: Sequence[LocalOptimizer]) -> None:
        names, remote = parameter_names(self._module), _remote(self._module)
        with together(self._group):
            for local, saved in zip(optimizers, checkpoint["optimizer_states"], strict=False):
                try:
                    state = _without(local.fitted(saved, names), remote)
                    if checkpoint.get("lr_schedulers"):
                        _check_groups(len(saved["param_groups"]), len(state["param_groups"]))
                except OptimusError as error:
                    raise OptimusError(f"Cannot resume {self._trainer.ckpt_path}: {error}.") from None
                # A single file's tensors are views of it, which training must not depend on.
                sharded = OURS in checkpoint and FORMAT_KEY not in checkpoint
                local.load_state_dict(state if sharded else internals.tree_map_only(Tensor, Tensor.clone, state))

    def _has_hooks(self) -> bool:
        """Whether the user's code sees the checkpoint while the model is whole."""
        whole = not any(p.is_meta or part_of(p).split for _, p in self._module.named_parameters())
        return whole and any(name == "on_load_checkpoint" for name, _ in user_hooks(self._trainer))

    def _restore(self, checkpoint: Any, strict: bool, optimizers: Sequence[LocalOptimizer] | None) -> None:
        """The weights, unless the model has them, and what the ``optimizers`` will need."""
        remote, names, saved = _remote(self._module), parameter_names(self._module), self._saved
        parts = {names.get(id(p), "?"): part for local in optimizers or () for p, part in local.parts.items()}
        weights = not self._has_weights
        with together(self._group):
            part: dict[str, Any] = {"state_dict": copy(checkpoint["state_dict"]) if weights else {}}
            if weights and (mismatch := _mismatch(self._module, part["state_dict"], strict)):
                raise unreadable(saved.location if saved else "the checkpoint", mismatch)
            elsewhere = {name: part["state_dict"].pop(name).to("meta") for name in remote & part["state_dict"].keys()}
            if optimizers is not None:
                foreign = remote | {name for name, own in parts.items() if own.own_shape == (0,)}
                part["optimizer_states"] = [_without(one, foreign) for one in checkpoint.get("optimizer_states", ())]
            part = self._read_own(part, parts)
            _take_quantisation(self._module, part["state_dict"])
        with together(self._group), RemoteParameter.tolerated():
            if weights:
                part["state_dict"].update(elsewhere)
                self._module.load_state_dict(part["state_dict"], strict=strict)
            if optimizers is not None:
                # Lightning restores the loops and the optimizers from this same dictionary, after on_fit_start.
                checkpoint["optimizer_states"] = part["optimizer_states"]
                self._rewind(checkpoint)

    def _read_own(self, checkpoint: Mapping[str, Any], parts: Mapping[Any, Part]) -> dict[str, Any]:
        """What this rank keeps of the checkpoint's tensors. Those that it cuts are held whole only one at a time."""
        weights, parameters = checkpoint["state_dict"], self._module.named_parameters(remove_duplicate=False)
        found = [(weights.get(name), part_of(p)) for name, p in parameters if part_of(p).split]
        for optimizer in checkpoint.get("optimizer_states", ()):
            names = optimizer.get(NAMES, {})
            for index, entry in optimizer["state"].items():
                found += [(value, parts[names[index]]) for value in entry.values() if names.get(index, "") in parts]
        cuts = {id(t): part for t, part in found if isinstance(t, Tensor) and t.ndim and t.shape == part.shape}

        def read(name: str, tensor: Tensor) -> Tensor:
            whole = self._saved.read(name, tensor) if self._saved else tensor
            return cuts[id(tensor)].take(whole) if id(tensor) in cuts else whole

        return map_tensors(checkpoint, read)

    def _rewind(self, checkpoint: dict[str, Any]) -> None:
        ours, ranks, rank = checkpoint.get(OURS, {}), checkpoint.get(RANKS, ()), self._group.rank()
        self.seed = ours.get("seed")
        if loop := checkpoint.get("loops", {}).get("fit_loop"):
            own = ranks[rank] if rank < len(ranks) else {}
            if ranks and len(ranks) != self._group.size():  # this rank's loader may have been another replica's
                own = {key: value for key, value in own.items() if key != "loaders"}
            rewound = self._position.rewind(loop, checkpoint["global_step"], ours.get("position"), own)
            checkpoint["loops"] = checkpoint["loops"] | {"fit_loop": rewound}


def parameter_names(module: nn.Module) -> dict[int, str]:
    return {id(parameter): name for name, parameter in module.named_parameters()}


def _remote(module: nn.Module) -> set[Any]:
    return {name for name, parameter in module.named_parameters(remove_duplicate=False) if parameter.is_meta}


class KeepPlace(pl.Callback):
    """Gives other strategies the resuming of ``OptimusStrategy``.

    Lightning alone ends an epoch that ``max_steps`` cut short, and counts batches whatever their size has become.
    """

    def __init__(self) -> None:
        self._position = Position()

    @classmethod
    def attach(cls, trainer: Any) -> None:
        if not hasattr(trainer.strategy, "_position") and not any(isinstance(each, cls) for each in trainer.callbacks):
            trainer.callbacks = [*trainer.callbacks, cls()]

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[_PLACE] = self._position.shared(trainer) or {"loading": describe_loading(trainer)}

    def on_load_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING and (loops := checkpoint.get("loops")):
            place = checkpoint.get(_PLACE) or checkpoint.get(OURS, {}).get("position")
            loops["fit_loop"] = self._position.rewind(loops["fit_loop"], checkpoint["global_step"], place, {})

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        position, self._position = self._position, Position()
        position.start(trainer)


def _without(optimizer: Mapping[str, Any], remote: set[str]) -> dict[str, Any]:
    names = optimizer.get(NAMES, {})
    return {**optimizer, "state": {i: entry for i, entry in optimizer["state"].items() if names.get(i) not in remote}}


def _take_quantisation(module: nn.Module, saved: dict[str, Any]) -> None:
    """bitsandbytes saves a 4-bit weight's scales and cannot load them. They never train, so the model has the same."""
    for name, parameter in module.named_parameters(remove_duplicate=False):
        state = vars(parameter).get("quant_state")
        for key, own in state.as_dict(packed=True).items() if state is not None else ():
            if not torch.equal(saved.pop(f"{name}.{key}", own).cpu(), own.cpu()):
                cause = f"The checkpoint's {name} is quantised otherwise than the model's. Nothing was loaded."
                raise OptimusError(f"{cause} Build the model from the same weights, with the same settings.")


def _check_groups(saved: int, ours: int) -> None:
    if saved != ours:
        cause = f"its learning-rate scheduler has state for {saved} parameter groups, but this optimizer has {ours}."
        raise OptimusError(f"{cause} Put newly trained parameters into the existing groups")


def _mismatch(module: nn.Module, saved: Mapping[str, Any], strict: bool) -> str | None:
    """What ``load_state_dict`` would complain of, but only after it has loaded the rest."""
    if any(map(_customises_loading, module.modules())):
        return None
    ours = nn.Module.state_dict(module, keep_vars=True)
    for name in (name for name in ours if name in saved and isinstance(ours[name], Tensor)):
        if (shape := part_of(ours[name]).shape) != saved[name].shape:
            return f"its {name} has shape {list(saved[name].shape)}, but the model's has {list(shape)}"
    for names, what in ((ours.keys() - saved.keys(), "it lacks"), (saved.keys() - ours.keys(), "the model lacks")):
        if strict and names:
            return f"{what} {min(names)} ({len(names)} such keys in all). strict_loading = False would allow that"
    return None


def _customises_loading(module: nn.Module) -> bool:
    methods = (type(module).load_state_dict, internals.load_from_state_dict(type(module)))
    hooks = internals.load_pre_hooks(module) or internals.load_post_hooks(module)
    return bool(hooks) or any(not method.__module__.startswith("torch.nn.") for method in methods)
