"""Catches the arguments of a step's encoder calls, on the rank that loaded the microbatch, and divides them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from optimus_lightning.model.guesses import agree, quietly, wrong_guess
from optimus_lightning.model.items import Call, Fields, Items
from optimus_lightning.model.packing import pack
from optimus_lightning.model.placeholders import Placeholders, Sketch, Spec
from optimus_lightning.model.probe import Probe
from optimus_lightning.model.replay import called_early, called_twice
from optimus_lightning.model.standins import Function, Handler, StandIns, Stop
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.workload import Piece


class _Catch(Handler):
    """Runs the step until it has entered every expected encoder."""

    def __init__(self, stand_ins: StandIns, probe: Probe, expected: set[str], reseed: Callable[[int], None]) -> None:
        self.stand_ins, self.probe, self.expected, self.reseed = stand_ins, probe, expected, reseed
        self.placeholders = Placeholders(stand_ins.device)
        self.calls: dict[str, Call] = {}
        self.passed = 0
        self.autocasts: dict[str, torch.dtype] = {}

    def layer(self, module: str, index: int, real: Function, call: Call) -> Any:
        if module == LLM:
            raise Stop
        return real(*call.args, **call.kwargs)

    def encoder(self, name: str, real: Function, call: Call) -> Any:
        if name in self.calls:
            raise called_twice(f"the encoder {name!r}")
        if name in self.expected:
            self._check_arguments(name, call)
            self.calls[name] = call
            if torch.is_autocast_enabled(self.stand_ins.device.type):
                self.autocasts[name] = torch.get_autocast_dtype(self.stand_ins.device.type)
            if self.calls.keys() == self.expected:
                raise Stop
        return self._placeholder(name, real, call)

    def generator(self, name: str, real: Function, call: Call) -> Any:
        raise called_early(name)

    def first(self, path: str, real: Function, call: Call) -> Any:
        module = self.stand_ins.anatomy.first[path]
        if isinstance(module, nn.Embedding) and len(call.args) == 1:  # the usual case needs no probe
            spec = Spec((*call.args[0].shape, module.embedding_dim), module.weight.dtype)
            return self._pass(self.placeholders.tensor(spec))
        return self._placeholder(f"first:{path}", real, call)

    def _placeholder(self, name: str, real: Function, call: Call) -> Any:
        with self.stand_ins.handled_by(Handler()):
            return self._pass(self.placeholders.value(self.probe.sketch(name, real, *call)))

    def _pass(self, result: Any) -> Any:
        self.passed += 1
        self.reseed(self.passed)
        return result

    def _check_arguments(self, name: str, call: Call) -> None:
        sums = [tensor.sum() for tensor in pack(call).tensors if tensor.requires_grad]
        if (
            sums
            and torch.autograd.grad(sums, self.placeholders.leaf, retain_graph=True, allow_unused=True)[0] is not None
        ):
            raise OptimusError(
                f"The arguments of the encoder {name!r} come from another encoder or from a Layout(first=) module, "
                "which run elsewhere. Take that module out of the layout, or name one method that calls both in "
                "Encoder(module=)."
            )


class Catcher:
    def __init__(self, stand_ins: StandIns, probe: Probe) -> None:
        self._stand_ins, self._probe = stand_ins, probe
        self._anatomy = stand_ins.anatomy
        self._joins: dict[str, bool] = {}
        self._coupled: set[str] = set()
        self.autocasts: dict[str, torch.dtype] = {}

    def refresh(self) -> None:
        """Look at the modules' training modes again."""
        layers = self._anatomy.layers[LLM]
        self._coupled = {name for name, encoder in self._anatomy.encoders.items() if encoder.couples_items(layers)}

    def catch(self, step: Callable[[], Any], microbatch: Fields, reseed: Callable[[int], None]) -> dict[str, Call]:
        expected = {name for name, encoder in self._anatomy.encoders.items() if encoder.items.expected(microbatch)}
        if not (expected := expected.difference(self._anatomy.following)):
            return {}
        catch = _Catch(self._stand_ins, self._probe, expected, reseed)
        restore_statistics = self._anatomy.keep_statistics()
        with suppress(Stop), self._stand_ins.handled_by(catch):
            step()
        restore_statistics()
        self.autocasts = catch.autocasts
        return catch.calls

    def divide(
        self, name: str, call: Call, microbatch: Fields, wanted: Callable[[float], int]
    ) -> Iterator[tuple[Piece, Call]]:
        """The number of pieces ``wanted`` for the call's tokens, or the whole call if it cannot be divided."""
        encoder = self._anatomy.encoders[name]
        tensors = pack(call).tensors
        differentiable = any(tensor.requires_grad for tensor in tensors)
        sizes = encoder.items.sizes(call, microbatch)
        elements = sum(sizes) if sizes else max((tensor.numel() for tensor in tensors), default=0)
        total = elements / encoder.elements_per_token
        count = min(len(sizes), wanted(total)) if sizes and name not in self._coupled else 1
        if not sizes or count < 2 or not self._results_join(name, encoder.items, call):
            yield Piece(name, 0, len(sizes or [0]), total, differentiable), call
            return
        for start, stop in pairwise(len(sizes) * index // count for index in range(count + 1)):
            piece = Piece(name, start, stop, sum(sizes[start:stop]) / encoder.elements_per_token, differentiable)
            yield piece, encoder.items.take(call, start, stop)

    def _results_join(self, name: str, items: Items, call: Call) -> bool:
        """Whether the result for two items has the shape of two results for one item, concatenated."""
        if items.guessed and name not in self._joins:
            self._verify(name, items, call)
            self._joins[name] = True
        if not items.independent and name not in self._joins:
            function = self._anatomy.encoders[name].function()
            try:
                one, two = (self._probe.sketch(name, function, *items.take(call, 0, stop)) for stop in (1, 2))
                self._joins[name] = _doubles(one, two)
            except OptimusError:  # its shapes depend on its data, and its weights are elsewhere
                self._joins[name] = False
        return items.independent or self._joins[name]

    def _verify(self, name: str, items: Items, call: Call) -> None:
        """Run the real encoder on the whole call and on its halves, whose results must join to the same values."""
        function, count = self._anatomy.encoders[name].function(), len(items.sizes(call, {}) or ())
        precision: AbstractContextManager[Any] = nullcontext()
        if name in self.autocasts:
            precision = torch.autocast(self._stand_ins.device.type, self.autocasts[name])

        def encode(call: Call) -> Any:
            args, kwargs = pack(call).map(torch.clone).unpack()
            return items.trim(function(*args, **kwargs))

        with quietly(self._anatomy), precision:
            whole = encode(call)
            try:
                joined = items.join([encode(items.take(call, *ends)) for ends in pairwise((0, count // 2, count))])
            except (RuntimeError, ValueError, TypeError, LookupError) as error:
                raise wrong_guess(self._anatomy, name, f"encoding a part of its images raises {error!r}") from error
            if not agree(joined, whole, self._anatomy):
                raise wrong_guess(self._anatomy, name, "its images give other features apart than together")


def _doubles(one: Sketch, two: Sketch) -> bool:
    if one.structure != two.structure:
        return False
    return all(
        len(a.shape) > 0 and (2 * a.shape[0], *a.shape[1:]) == tuple(b.shape)
        for a, b in zip(one.parts, two.parts, strict=True)
    )
