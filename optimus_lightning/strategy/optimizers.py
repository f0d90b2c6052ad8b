"""An optimizer that was built for the whole model, and steps only this rank's parameters."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from optimus_lightning import internals
from optimus_lightning.checkpoint.saving import Join
from optimus_lightning.checkpoint.tensors import NAMES
from optimus_lightning.distributed.consensus import gather_objects
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part, assemble
from optimus_lightning.model.patching import patched
from optimus_lightning.model.trees import tensors_in
from optimus_lightning.strategy.precision import restore_widths

_PER_PARAMETER = ("params", "param_names")


class LocalOptimizer:
    """Its state is saved and loaded under the whole model's numbering, as one process would.

    Methods take ``names``, the name of each of the model's parameters by its ``id``.

    Args:
        parts: What this rank updates of the parameters that it does not update whole.
        remote: The parameters of other stages.
    """

    def __init__(self, optimizer: Optimizer, parts: Mapping[Any, Part], remote: Collection[Any] = ()) -> None:
        self.optimizer, self.parts = optimizer, parts
        self._whole: list[dict[str, list[Any]]] = []
        self._remote = remote
        self._prune()
        self._guard = optimizer.register_state_dict_pre_hook(_refuse_partial_state) if parts or remote else None
        for parameter in parts.keys() & optimizer.state.keys():  # some optimizers start with a state
            optimizer.state[parameter] = own_state(optimizer.state[parameter], parts[parameter])

    def _prune(self) -> None:
        groups = self.optimizer.param_groups
        self._whole = [{key: list(group[key]) for key in _PER_PARAMETER if key in group} for group in groups]
        for group, whole in zip(groups, self._whole, strict=True):
            for key, values in whole.items():
                group[key] = [value for value, p in zip(values, whole["params"], strict=True) if p not in self._remote]
        for parameter in [parameter for parameter in self.optimizer.state if parameter in self._remote]:
            del self.optimizer.state[parameter]

    @contextmanager
    def unpruned(self) -> Iterator[list[Tensor]]:
        """The groups list the whole model's parameters, which are also given."""
        for group, whole in zip(self.optimizer.param_groups, self._whole, strict=False):
            group.update(whole)
        try:
            yield [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        finally:
            self._prune()

    def state_dict(self, names: Mapping[int, str], group: ProcessGroup, join: Join) -> dict[str, Any]:
        """The whole optimizer's groups, with the state of this rank's parameters. All ranks must call it.

        ``join`` gives what stands in it for state that lies on several ranks.
        """
        with self.unpruned() as parameters:
            saved: dict[str, Any] = self._own_state_dict() | {NAMES: _names(parameters, names)}
        state = saved["state"] = {index: dict(entry) for index, entry in saved["state"].items() if entry}
        held: dict[tuple[int, str], tuple[Part, Tensor]] = {}
        for index, entry in state.items():
            if (part := self.parts.get(parameters[index])) is not None:
                tensors = ((key, value) for key, value in entry.items() if isinstance(value, Tensor))
                held |= {(index, key): (part, value) for key, value in tensors if value.shape == part.own_shape}
        split = (index for index in state if parameters[index] in self.parts and self.parts[parameters[index]].split)
        odd = [(i, key) for i in split for key, v in state[i].items() if (i, key) not in held and _has_values(v)]
        for found in filter(None, gather_objects(odd[:1], group)):
            raise OptimusError(
                f"Cannot save: the optimizer's {found[0][1]!r} for {saved[NAMES][found[0][0]]} is not shaped like that "
                "weight, so its tensor-parallel shares cannot be joined. Use an optimizer such as AdamW, or tp=1."
            )
        for (index, key), value in join(held, group).items():
            state[index][key] = value
        return saved

    def make_whole(self, group: ProcessGroup) -> None:
        """After a fit without a pipeline, give every rank all of the state, as under DDP."""
        for parameter, part in self.parts.items():
            own = internals.tree_map_only(Tensor, Tensor.cpu, self.optimizer.state.get(parameter, {}))
            fragments = [fragment for fragment in gather_objects((part, own), group) if fragment[1]]
            for key, value in fragments[0][1].items() if fragments else ():
                sliced = _is_per_value(key, value) and value.shape == fragments[0][0].own_shape
                whole = assemble([(p, e[key]) for p, e in fragments]) if sliced else value
                self.optimizer.state[parameter][key] = whole
        self.parts = {}
        if self._guard is not None:
            self._guard.remove()

    def _own_state_dict(self) -> dict[str, Any]:
        hooks = internals.state_dict_pre_hooks(self.optimizer) if self._guard is not None else {}
        others = OrderedDict((key, hook) for key, hook in hooks.items() if hook is not _refuse_partial_state)
        with patched([(self.optimizer, internals.state_dict_pre_hooks.name, others)] if hooks else []):
            return self.optimizer.state_dict()

    def fitted(self, saved: Mapping[str, Any], names: Mapping[int, str]) -> dict[str, Any]:
        """A saved state under this optimizer's numbering. Parameters and groups that it lacks start afresh."""
        with self.unpruned() as parameters:
            groups, ours = self._own_state_dict()["param_groups"], _names(parameters, names)
        theirs, saved_groups = saved.get(NAMES), saved["param_groups"]
        if theirs is None:
            sizes = [[len(group["params"]) for group in side] for side in (saved_groups, groups)]
            if sizes[0] != sizes[1]:
                raise OptimusError(
                    f"its optimizer has groups of {sizes[0]} parameters, and this one has groups of {sizes[1]}. It "
                    "does not name them, so resume it with the optimizer that it was saved with"
                )
            indices = (index for group in saved_groups for index in group["params"])
            theirs = dict(zip(indices, ours.values(), strict=True))
        by_name = {theirs[index]: entry for index, entry in saved["state"].items() if index in theirs}
        group_of = {theirs[index]: group for group in saved_groups for index in group["params"]}
        for number, group in enumerate(groups):
            known = (group_of[ours[index]] for index in group["params"] if ours[index] in group_of)
            match: dict[str, Any] = next(known, {})
            if len(groups) == len(saved_groups):
                match = saved_groups[number]
            group.update({key: value for key, value in match.items() if key not in _PER_PARAMETER})
        state = {index: by_name[name] for index, name in ours.items() if name in by_name}
        return {**saved, "param_groups": groups, "state": state, NAMES: ours}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        with self.unpruned() as parameters:
            entries = {i: own_state(entry, self.parts.get(parameters[i])) for i, entry in state["state"].items()}
            self.optimizer.load_state_dict(state | {"state": {i: entry for i, entry in entries.items() if entry}})
            for index in filter(entries.get, entries):
                restore_widths(self.optimizer.state[parameters[index]], entries[index], parameters[index])


def _refuse_partial_state(optimizer: Optimizer) -> None:
    raise OptimusError(
        "This rank has only its share of the optimizer's state. Call trainer.save_checkpoint() on all ranks, or use "
        "OptimusStrategy(llm=Plan(pp=1), shard_optimizer=False)."
    )


def own_state(entry: dict[str, Any], part: Part | None) -> dict[str, Any]:
    """A parameter's optimizer state, less what other ranks update. It may have been cut already."""
    if part is None:
        return entry
    if part.own_shape == (0,):
        return {}
    shapes = {part.share_shape: part._replace(shape=part.share_shape, split=None), part.shape: part}
    sliced = (key for key, value in entry.items() if _is_per_value(key, value) and value.shape in shapes)
    return entry | {key: shapes[entry[key].shape].take(entry[key]) for key in sliced}


def _has_values(state: Any) -> bool:
    return any(tensor.numel() > 1 for tensor in tensors_in(state))


def _is_per_value(key: str, value: Any) -> bool:
    return isinstance(value, Tensor) and key not in ("step", "mu_product")


def _names(parameters: list[Tensor], names: Mapping[int, str]) -> dict[int, str]:
    return {index: names.get(id(parameter), f"#{index}") for index, parameter in enumerate(parameters)}
