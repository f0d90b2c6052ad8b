"""Runs a step without its model, to learn whether the step itself could notice the length of its tokens.

It could not if it only hands them to the model, takes only the loss, and goes the same way when it runs for real.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from optimus_lightning.model.absent import METADATA, Absent
from optimus_lightning.model.items import Fields
from optimus_lightning.model.packing import pack
from optimus_lightning.model.patching import Patch, patched
from optimus_lightning.model.placeholders import Withheld, function_name, tensors_in
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.standins import StandIns, Stop

_LENGTHLESS = frozenset({"dtype", "device", "ndim", "dim", "is_floating_point", "is_cuda", "__len__", "__hash__"})
# A step may branch on a value that it reads, and keep one that it detaches. Neither is the real one here.
_ESCAPES = Withheld._READS | {"detach", "data", "cpu", "is_nonzero", "__format__", "__repr__", "__contains__"}
_EDITS = frozenset({"__set__", "__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"})
_DEPTH = 3  # of the dictionaries in which a step's stores are undone


def _stop(*args: Any) -> NoReturn:
    raise Stop


class _First:
    """A shape or a model's output, of which only the first entry may be used: the rows, or the loss."""

    __getattr__ = __iter__ = __eq__ = __len__ = __contains__ = __repr__ = _stop

    def __init__(self, value: Any, *names: str) -> None:
        self._entries = dict.fromkeys((0, *names), value)
        vars(self).update(dict.fromkeys(names, value))

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key] if isinstance(key, int | str) and key in self._entries else _stop()


class _Watch(TorchFunctionMode):
    """Ends the step before it computes with the tokens or a weight, reads a value, or edits a tensor."""

    def __init__(self, tokens: Iterable[Tensor]) -> None:
        super().__init__()
        self._tokens = set(map(id, tokens))

    def sees_tokens(self, arguments: Any) -> bool:
        return any(id(tensor) in self._tokens for tensor in tensors_in(arguments))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        edits = name in _EDITS or (name.endswith("_") and not name.endswith("__"))
        if edits or name in _ESCAPES or kwargs.get("inplace") or kwargs.get("out") is not None:
            raise Stop
        if name in _LENGTHLESS:
            return func(*args, **kwargs)
        if name not in METADATA and any(isinstance(tensor, nn.Parameter) for tensor in tensors_in((args, kwargs))):
            raise Stop
        if not self.sees_tokens((args, kwargs)):
            return func(*args, **kwargs)
        if name in ("shape", "size") and not kwargs:
            shape = _First(len(args[0]))
            return shape[args[1]] if args[1:] else shape
        return args[0] if name == "to" and func(*args, **kwargs) is args[0] else _stop()


def passes_through(
    step: Callable[[Any], Any],
    microbatch: Any,
    tokens: Iterable[Tensor],
    model: nn.Module,
    accepts: Callable[[Fields], bool],
    stand_ins: StandIns,
    seeder: Seeder,
) -> bool:
    """Whether the step calls ``model`` once, with arguments that it ``accepts``, and does nothing else with them."""
    root, watch, calls = stand_ins.anatomy.root, _Watch(tokens), []
    loss = torch.full((), torch.nan, device=stand_ins.device, requires_grad=True)

    def forward(*args: Any, **kwargs: Any) -> _First:
        arguments = kwargs | dict(zip(("input_ids",), args, strict=True) if args else ())
        calls.append(accepts(arguments))
        return _First(loss, "loss") if calls == [True] else _stop()

    patches, state = [(model, "forward", forward), *_metric_patches(root, watch)], seeder.state()
    try:
        copy = pack(microbatch).unpack()
        with _undone(root), patched(patches), Absent.in_replay(stand_ins.device):  # noqa: SIM117
            with stand_ins.without_collectives(), watch:
                step(copy)
        before, after = pack(state), pack(seeder.state())
        drew = before.structure != after.structure or not all(map(torch.equal, before.tensors, after.tensors))
        return calls == [True] and not drew
    except (Stop, Exception):  # whatever is wrong with the step, its real run will say
        return False
    finally:
        seeder.restore(state)


def _metric_patches(root: nn.Module, watch: _Watch) -> Iterator[Patch]:
    """A muted metric touches no argument, but the real one will."""

    def update(muted: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _stop() if watch.sees_tokens((args, kwargs)) else muted(*args, **kwargs)

    for module in root.modules():
        if "update" in vars(module) and hasattr(type(module), "compute"):
            yield from ((module, name, partial(update, getattr(module, name))) for name in ("update", "forward"))


@contextmanager
def _undone(root: nn.Module) -> Iterator[None]:
    """Take back what the step stores on its module, such as a list of losses."""

    def restore(entries: dict[Any, Any], saved: dict[Any, Any]) -> None:
        for key in entries.keys() - saved.keys():
            del entries[key]
        entries.update({key: value for key, value in saved.items() if key not in entries or entries[key] is not value})

    def note(value: Any, depth: int) -> None:
        if isinstance(value, list):
            undo.callback(value.__delitem__, slice(len(value), None))
        elif isinstance(value, dict) and depth:
            undo.callback(restore, value, dict(value))
            for part in value.values():
                note(part, depth - 1)

    with ExitStack() as undo:
        note(vars(root), _DEPTH)
        yield
