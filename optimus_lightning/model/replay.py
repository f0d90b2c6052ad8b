"""Runs one chunk of a module, by running the user's code with stand-ins for everything else."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.items import Call
from optimus_lightning.model.packing import pack
from optimus_lightning.model.placeholders import Placeholders, Sketch, Spec, Withheld, tensors_in
from optimus_lightning.model.probe import Probe
from optimus_lightning.model.seeding import Seeder, mix
from optimus_lightning.model.shard import SEQUENCE, Shard, made_whole, own_part
from optimus_lightning.model.sidelines import Sideline
from optimus_lightning.model.standins import Function, Handler, StandIns, Stop
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import LLM, Chunk

BYPASS = (
    "A value bypasses a stage boundary of the {}: the step uses an inner hidden state, an encoder's features or the "
    "output of a Layout(first=) module on a later stage. Only each layer's first argument crosses stages. Compute the "
    "loss from the last layer's output alone, take the module out of first=, or use Plan(pp=1). If every layer reads "
    "an encoder's features, set Encoder(cross_attention=True). With re-entrant checkpointing of code before the LLM, "
    "pass use_reentrant=False."
)


def called_twice(what: str) -> OptimusError:
    return OptimusError(
        f"The step runs {what} more than once, but a step must call the LLM once and each encoder at most once. "
        "Concatenate the inputs along the batch dimension and make one call."
    )


def called_early(name: str) -> OptimusError:
    return OptimusError(
        f"The step calls the generator {name!r} before the LLM's last layer, but generators follow the LLM. Call "
        "it later, or take it out of Layout(generators=)."
    )


@dataclass
class Notes:
    """What earlier chunks saw, from which later ones make their placeholders.

    Attributes:
        calls: The results of encoders and ``first`` modules, by name and call number.
        layers: The results of the layers that did not return a tensor like their input.
        sidelines: What else each layer left behind.
        sums: In the first steps, the sums of the next layer's other tensor arguments, which must come out the same.
        length: The tokens of the whole activation, if each lane hands over its own part.
    """

    calls: dict[tuple[str, int], Sketch] = field(default_factory=dict)
    layers: dict[int, Sketch] = field(default_factory=dict)
    sidelines: dict[int, list[Sideline]] = field(default_factory=dict)
    sums: list[float] | None = None
    length: int | None = None


class Handover(NamedTuple):
    """What a chunk passes on: the activation, and real values that the next chunk needs beside it."""

    hidden: Tensor | None
    carried: Any
    notes: Notes


class _Alias(torch.autograd.Function):
    """The same data as a received leaf, on which in-place operations are allowed."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Replay(Handler):
    """One forward of one chunk. It handles that chunk's backward too, in which checkpointing calls layers again."""

    def __init__(
        self, stand_ins: StandIns, seeder: Seeder, module: str, chunk: Chunk, seed: int, received: Handover
    ) -> None:
        self.stand_ins, self.seeder, self.module, self.chunk, self.seed = stand_ins, seeder, module, chunk, seed
        self.received, self.notes = received.hidden, received.notes
        self.carried = received.carried
        self.live = chunk.start == 0
        self._lanes, self._length = stand_ins.lanes.get(module), received.notes.length
        self.leads = self._lanes is None or self._lanes.lane == 0
        self.last = chunk.stop >= len(stand_ins.anatomy.layers[module])
        self.placeholders = Placeholders(stand_ins.device)
        self.hidden_shape: tuple[int, ...] = ()
        self.thrifty: Callable[[int, Function], Function] = lambda index, real: real
        self._on_entry: Callable[[], None] = lambda: None
        self._restore_statistics: Callable[[], None] = lambda: None
        self._skipped: Tensor | None = None
        self._entry: int | None = None
        self._reached = -1
        self._outgoing: Tensor | None = None
        self._training, self._without_graph = torch.is_grad_enabled(), False
        self._recomputing = False

    def forward(self, function: Callable[[], Any], on_entry: Callable[[], None]) -> Any:
        """Return the call's result from the last chunk, and a :class:`Handover` from the others.

        ``on_entry`` is called where the chunk's own work starts.
        """
        self._on_entry = on_entry
        self.seeder.seed_all(self.seed)
        if self.live:
            on_entry()
        elif self.module == LLM:
            self._restore_statistics = self.stand_ins.anatomy.keep_statistics()
        try:
            with self.stand_ins.handled_by(self):
                result = function() if self._lanes is None else made_whole(function())
        except Stop:
            result = Handover(self._outgoing, self._carry(), self.notes)
        finally:
            self._outgoing = self._skipped = None
            self._recomputing, entered, self.live = True, self.live, False
        if not (entered and (self.last or isinstance(result, Handover))):
            raise OptimusError(
                f"The step did not call the {self.module}'s layers {self.chunk.start} to {self.chunk.stop} in turn. "
                "Check that layers= names the ModuleList which it runs, and that it calls each layer as layer(hidden)."
            )
        return result

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        try:
            with self.stand_ins.handled_by(self):
                torch.autograd.backward(outputs, gradients)
        except Stop:
            raise self._checkpoint_across_stages() from None
        if self.placeholders.were_used():
            raise OptimusError(BYPASS.format(self.module))

    def _carry(self) -> Any:
        return self.carried

    def layer(self, module: str, index: int, real: Function, call: Call) -> Any:
        if module != self.module:
            return real(*call.args, **call.kwargs)
        if not self._recomputing:
            if index <= self._reached:
                raise called_twice(f"layer {index} of the {module}")
            self._reached = index
        hidden, replace = hidden_argument(real, call)
        if index >= self.chunk.stop:
            self._hand_over(hidden, call)
        if index < self.chunk.start:
            result = self._skip(index, hidden)
        else:
            if self._entry is None:
                if index == self.chunk.start:
                    self._check_other_arguments(hidden, call)
                self._enter(index, hidden)
            if index == self._entry and self.received is not None:
                hidden = self._as_received(_Alias.apply(self.received))
                call = replace(hidden)
            # A seed per layer makes dropout masks differ between layers, and not depend on the cut.
            self.seeder.seed_torch(mix(self.seed, index, 0))
            result = self._compute(index, real if self._recomputing else self.thrifty(index, real), call, hidden)
        self.seeder.seed_torch(mix(self.seed, index, 1))
        return result

    def _as_received(self, tensor: Tensor) -> Tensor:
        return (
            tensor
            if self._lanes is None or self._length is None
            else Shard.of(tensor, self._lanes, SEQUENCE, self._length)
        )

    def _compute(self, index: int, real: Function, call: Call, hidden: Tensor) -> Any:
        if self.last or self._recomputing:
            return real(*call.args, **call.kwargs)
        anatomy, shape = self.stand_ins.anatomy, hidden.shape
        with anatomy.sidelines.recording(anatomy.layers[self.module][index], call, hidden.numel()) as sidelines:
            result = real(*call.args, **call.kwargs)
        lost = self._training and not torch.is_grad_enabled()
        self._without_graph = lost and (self._without_graph or hidden.requires_grad)
        if sidelines:
            self.notes.sidelines[index] = sidelines
        if not (isinstance(result, Tensor) and result.shape == shape):
            largest = max((tensor.numel() for tensor in pack(result).tensors), default=0)
            self.notes.layers[index] = Sketch.of(result, limit=min(largest, hidden.numel()))
        return result

    def _enter(self, index: int, hidden: Tensor) -> None:
        self._entry, self.hidden_shape = index, tuple(hidden.shape)
        if not self.live:
            self.live = True
            self._restore_statistics()
            self._on_entry()

    def _skip(self, index: int, hidden: Tensor) -> Any:
        if index in self.notes.sidelines and not self._recomputing:
            anatomy = self.stand_ins.anatomy
            sidelines = pack(self.notes.sidelines[index]).map(Tensor.clone).unpack()
            anatomy.sidelines.restore(anatomy.layers[self.module][index], sidelines)
        if index in self.notes.layers:
            return self.placeholders.value(self.notes.layers[index])
        if hidden is not self._skipped or not hidden.requires_grad:
            self._skipped = self.placeholders.tensor(Spec.of(hidden))
        return self._skipped

    def _check_other_arguments(self, hidden: Tensor, call: Call) -> None:
        """A mask that is computed from a placeholder is neither NaN nor has a gradient, but it is wrong."""
        if self.notes.sums is None:
            return
        sums = _sums(call, hidden)
        pairs = zip(sums, self.notes.sums, strict=False)
        if len(sums) != len(self.notes.sums) or any(abs(a - b) > 1e-3 * max(abs(a), abs(b), 1) for a, b in pairs):
            raise OptimusError(BYPASS.format(self.module))

    def _hand_over(self, hidden: Tensor, call: Call) -> None:
        self.notes.sums = _sums(call, hidden) if self.stand_ins.wary else None
        if isinstance(hidden, Withheld):
            raise Withheld.refusal()
        if self._without_graph and not hidden.requires_grad:
            raise self._checkpoint_across_stages()
        if self._entry is None and self.received is not None:  # layer drop skipped the whole chunk
            hidden = self._as_received(self.received)
            self._enter(self.chunk.start, hidden)
        self._outgoing, self.notes.length = hidden, None
        if self._lanes is not None:
            with torch.set_grad_enabled(self._training):  # re-entrant checkpointing has turned it off
                self._outgoing, self.notes.length = own_part(hidden, self._lanes), hidden.shape[SEQUENCE]
        raise Stop

    def _checkpoint_across_stages(self) -> OptimusError:
        return OptimusError(
            f"One checkpoint() or no_grad() call spans the stage boundary before layer {self.chunk.stop} of the "
            f"{self.module}. Checkpoint each layer by itself, or move the boundary with Plan(layers=)."
        )


class LLMReplay(Replay):
    """``carried`` maps each encoder's name to the results of its pieces."""

    carried: Mapping[str, Sequence[Any]]

    def __init__(
        self, stand_ins: StandIns, seeder: Seeder, chunk: Chunk, seed: int, received: Handover, probe: Probe
    ) -> None:
        super().__init__(stand_ins, seeder, LLM, chunk, seed, received)
        self._probe = probe
        self._calls: Counter[str] = Counter()

    def _carry(self) -> Any:
        encoders = self.stand_ins.anatomy.encoders
        return {name: pieces for name, pieces in self.carried.items() if encoders[name].feeds > self.chunk.stop}

    def encoder(self, name: str, real: Function, call: Call) -> Any:
        if self._calls[name] and not self._recomputing:
            raise called_twice(f"the encoder {name!r}")
        if self._reached >= 0 and not self._recomputing:
            raise OptimusError(
                f"The step calls the encoder {name!r} after the LLM has started, but encoders run ahead of the "
                "LLM. Call it earlier, or take it out of Layout(encoders=)."
            )
        if name in self.carried:
            return self._noted(name, lambda: self._features(name), real_here=True)
        return self._noted(name, lambda: self._unexpected(name, real, call), real_here=self.chunk.start == 0)

    def generator(self, name: str, real: Function, call: Call) -> Any:
        raise called_early(name)

    def first(self, path: str, real: Function, call: Call) -> Any:
        real_here = self.chunk.start == 0
        after_llm = self._reached >= 0 and not self._recomputing
        if after_llm and any(parameter.is_meta for parameter in self.stand_ins.anatomy.first[path].parameters()):
            raise OptimusError(
                f"The step calls {path} after the LLM has started, but only the first stage holds it. A step "
                "must call the LLM once and each encoder at most once. If it does, take the module out of "
                "Layout(first=)."
            )
        return self._noted(f"first:{path}", lambda: real(*call.args, **call.kwargs), real_here)

    def _noted(self, name: str, compute: Callable[[], Any], real_here: bool) -> Any:
        """The real result on the first chunk, which notes its shape, and a placeholder of that shape later."""
        key = (name, self._calls[name])
        self._calls[name] += 1
        if not real_here and key in self.notes.calls:
            result = self.placeholders.value(self.notes.calls[key])
        else:
            # Calls within the call are not noted, as later chunks never make them.
            with self.stand_ins.handled_by(Handler()):
                result = compute()
            if self.chunk.start == 0 and not self.last and not self._recomputing:
                self.notes.calls[key] = Sketch.of(result)
        # Only the first chunk drew random numbers in there.
        if not self._recomputing:
            self.seeder.seed_torch(mix(self.seed, self._calls.total(), 2))
        return result

    def _features(self, name: str) -> Any:
        """Made where the step calls the encoder, so that under its ``no_grad()`` they have no gradient."""
        pieces = pack(self.carried[name]).map(_Alias.apply).unpack()
        return self.stand_ins.anatomy.encoders[name].items.join(pieces) if len(pieces) > 1 else pieces[0]

    def _unexpected(self, name: str, real: Function, call: Call) -> Any:
        """A call on a microbatch without items: on empty tensors, or on a dummy that the step made up."""
        if any(tensor.numel() for tensor in tensors_in(call) if tensor.is_floating_point()):
            return real(*call.args, **call.kwargs)
        sketch = self._probe.sketch(name, real, *call)
        if any(0 not in part.shape for part in sketch.parts if isinstance(part, Spec)):
            return real(*call.args, **call.kwargs)
        with torch.no_grad():
            return self.placeholders.value(sketch)


def _sums(call: Call, hidden: Tensor) -> list[float]:
    """NaN for an argument that holds a placeholder, which then compares as equal to anything."""
    others = (tensor for tensor in tensors_in(call) if tensor is not hidden and not isinstance(tensor, Withheld))
    return [
        float(tensor.detach().abs().sum(dtype=torch.float64) if tensor.dtype != torch.bool else tensor.sum())
        for tensor in others
    ]


def hidden_argument(real: Function, call: Call) -> tuple[Tensor, Callable[[Tensor], Call]]:
    """A layer's first argument, and a function that replaces it."""
    args, kwargs = call
    if args:
        hidden, replace = args[0], lambda new: Call((new, *args[1:]), kwargs)
    else:
        name = next(name for name in (*inspect.signature(real).parameters, *kwargs) if name in kwargs)
        hidden, replace = kwargs[name], lambda new: Call(args, {**kwargs, name: new})
    if not isinstance(hidden, Tensor):
        raise OptimusError(f"A layer's first argument must be the hidden state, a tensor, not {type(hidden).__name__}.")
    return hidden, replace
