"""Watches what a part does beside computing its result: hooks, batch statistics, changing buffers and attributes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from optimus_lightning import internals
from optimus_lightning.model import state as states
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.model.state import LIBRARIES, Change, Changes, Containers, Snapshot, package_of

_HOOKS = [hooks.name for hooks in internals.call_hooks]
_FLAGS = (bool, int, float, type(None))
_SMALL = 4096  # elements of a tensor that is copied for every task, so that a change to it can be taken back


class PartState:
    """One part's state on this rank: a ``baseline`` from before the batch, which a step may have ``touched``."""

    def __init__(self, spec: ModelSpec, name: str) -> None:
        self._modules = modules = spec.parts[name].scope
        # The hooks of the module that the step calls run in the step.
        called = {id(entry.owner) for entry in spec.entries.values() if entry.part == name}
        inner = [(index, module) for index, module in enumerate(modules) if id(module) not in called]
        self._hooks = [((index, kind), vars(module)[kind]) for index, module in inner for kind in _HOOKS]
        self._code = list(dict.fromkeys(type(m).forward for m in modules if package_of(type(m)) not in LIBRARIES))
        self._norms = [module for module in modules if isinstance(module, internals.BatchNorm)]
        self._flags = [(vars(m), key) for m in modules for key, value in vars(m).items() if isinstance(value, _FLAGS)]
        self._holds_root = spec.root in modules
        self._set_by_steps: dict[Any, set[Any]] = {}
        self._take_baseline()
        self.begin()

    def _take_baseline(self) -> None:
        self._hooked = self.hooks()
        self.baseline, self.known_hooks = Snapshot(self.containers()), frozenset(self._hooked)

    def begin(self) -> None:
        """Start a batch. Comparing is quicker than a new snapshot, and usually nothing has changed."""
        if self.hooks() != self._hooked or self.baseline.changes():
            self._take_baseline()
        slots = (internals.buffers(module) for module in self._modules)
        self.buffers = [(buffers, key) for buffers in slots for key, tensor in buffers.items() if tensor is not None]
        self.touched = False

    def hooks(self) -> dict[Any, Any]:
        """The user's own hooks, by their places."""
        found = ((place, hook) for place, hooks in self._hooks if hooks for hook in hooks.values())
        own = [(place, hook) for place, hook in found if package_of(hook) not in LIBRARIES]
        return {(*place, sum(p == place for p, _ in own[:n])): hook for n, (place, hook) in enumerate(own)}

    def containers(self) -> Containers:
        code = [(("code", index), forward) for index, forward in enumerate(self._code)]
        return states.containers_in([*enumerate(self._modules), *code, *self.hooks().items()])

    def why_whole(self) -> str | None:
        """Why calls may be neither divided nor repeated, as far as that shows before they run."""
        if self.hooks() or internals.global_forward_hooks:
            return "it has hooks"
        if any(norm.training or not norm.track_running_stats for norm in self._norms):
            return "it has batch statistics"
        return None

    def reaches_steps(self) -> bool:
        """Whether its state is likely to include what steps read and write themselves."""
        return self._holds_root or bool(self.known_hooks)

    def fingerprint(self) -> bytes:
        """Which of the modules' flags and numbers are off. A division is checked again when one flips."""
        values = (attributes.get(key) for attributes, key in self._flags)
        return bytes([isinstance(value, _FLAGS) and not value for value in values])

    def set_by_step(self) -> Changes:
        """What the step has changed. A number that a step once set is always sent, as the ranks' may differ since."""
        changes = self.baseline.changes()
        for path, change in changes.items():
            if isinstance(change.entries, dict):
                flags = (key for key, value in change.entries.items() if isinstance(value, (*_FLAGS, str)))
                self._set_by_steps.setdefault(path, set()).update(flags)
        for path, keys in self._set_by_steps.items():
            if keys and (container := self.baseline.containers.get(path)) is not None:
                entries, removed = changes.get(path, Change({}))
                changes[path] = Change({key: container[key] for key in keys if key in container} | entries, removed)
        return changes

    @contextmanager
    def as_set(self, given: Changes) -> Iterator[Snapshot]:
        """Show a call the state as its own step set it, and then put back this rank's.

        Whatever the call changes is the caller's to take back, from the snapshot that it gets.
        """
        self.touched = self.touched and bool(self.baseline.changes())
        if not (given or self.touched):
            yield self.baseline
            return
        own = Snapshot(self.containers())
        self.baseline.restore()
        states.apply_changes(given, self.baseline.containers)
        try:
            yield Snapshot(self.containers())
        finally:
            self.baseline.restore()
            own.restore()


class TensorWatch:
    """Notices changes to a part's buffers and to the tensors that its attributes hold.

    Versions show most. ``thorough`` also compares values, which shows an edit through ``.data`` but reads the device.
    """

    def __init__(self, state: PartState, snapshot: Snapshot, thorough: bool) -> None:
        self._slots, self._thorough = state.buffers, thorough
        self._tensors: list[Any] = [*(buffers[name] for buffers, name in self._slots), *snapshot.tensors]
        with internals.without_torch_function():
            self._versions = list(map(_version, self._tensors))
            self._copies = [t.detach().clone() if thorough or t.numel() <= _SMALL else None for t in self._tensors]

    def changed(self) -> tuple[bool, bool]:
        """Whether a buffer has changed, and whether another tensor has."""
        if not self._tensors:
            return False, False
        with internals.without_torch_function():
            edited = list(map(self._is_edited, self._tensors, self._versions, self._copies))
        rebound = any(slots[key] is not old for (slots, key), old in zip(self._slots, self._tensors, strict=False))
        return rebound or any(edited[: len(self._slots)]), any(edited[len(self._slots) :])

    def restore(self) -> bool:
        """Take the changes back, and return whether all could be."""
        for (buffers, name), tensor in zip(self._slots, self._tensors, strict=False):
            buffers[name] = tensor
        restored = True
        for tensor, version, copy in zip(self._tensors, self._versions, self._copies, strict=True):
            if copy is not None and not tensor.is_meta:
                tensor.data.copy_(copy)
            restored &= copy is not None or _version(tensor) == version
        return restored

    def _is_edited(self, tensor: Tensor, version: int, copy: Tensor | None) -> bool:
        if self._thorough and copy is not None and not tensor.is_meta:
            return not torch.equal(tensor.nan_to_num(), copy.nan_to_num())
        return _version(tensor) != version


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else internals.version(tensor)


def graph_nodes(tensors: list[Tensor]) -> Iterator[Any]:
    """The nodes of the autograd graph behind some tensors."""
    todo = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    seen = set(todo)
    while todo:
        yield (node := todo.pop())
        new = {following for following, _ in node.next_functions if following is not None} - seen
        seen |= new
        todo += new


def injects_gradient(node: Any) -> bool:
    """Whether a node may add a loss's gradient in the backward, as DeepSeek's and Megatron-LM's routers do.

    It is a custom function that takes a computed scalar and returns more. Such a gradient does not scale with the
    loss's weight, and it counts once for each microbatch.
    """
    if not isinstance(node, BackwardCFunction) or all(not len(meta.shape) for meta in internals.input_metadata(node)):
        return False
    computed = ((edge, slot) for edge, slot in node.next_functions if edge is not None and edge.next_functions)
    return any(not len(internals.input_metadata(edge)[slot].shape) for edge, slot in computed)


def adds_term(node: Any) -> bool:
    """Whether a node may add a term to a loss without changing its value, as RWKV's penalty on the logits does.

    It is a custom function that returns a scalar, and takes a computed one together with more.
    """
    if not isinstance(node, BackwardCFunction) or any(len(meta.shape) for meta in internals.input_metadata(node)):
        return False
    taken = [(edge, len(internals.input_metadata(edge)[slot].shape)) for edge, slot in node.next_functions if edge]
    return any(axes for _, axes in taken) and any(edge.next_functions and not axes for edge, axes in taken)
