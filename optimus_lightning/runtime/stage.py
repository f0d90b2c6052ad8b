"""Runs one chunk of a part: the part's own forward, in which the layers of other stages are skipped."""

import pickle
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optimus_lightning.errors import OptimusError
from optimus_lightning.internals import without_dispatch_modes
from optimus_lightning.model import host_values
from optimus_lightning.model.effects import TensorWatch, graph_nodes, injects_gradient
from optimus_lightning.model.finding import FoundEncoder
from optimus_lightning.model.joining import Omitted, Unavailable
from optimus_lightning.model.pretrained import output_collector
from optimus_lightning.model.seeding import mix
from optimus_lightning.model.shard import SEQUENCE, Shard, own_part, whole
from optimus_lightning.model.state import Containers, Snapshot, apply_changes, containers_in, is_cache
from optimus_lightning.model.trees import (
    Arguments,
    Function,
    Packed,
    children,
    hidden_argument,
    map_leaves,
    pack,
    rebuild,
)
from optimus_lightning.runtime.chain import run_links
from optimus_lightning.runtime.messages import Retry, StageOutput
from optimus_lightning.runtime.routing import Handler, collective_refusal, handled_by, unwatched
from optimus_lightning.runtime.shortcuts import title
from optimus_lightning.runtime.skipped import NeedLayers, Skipped, layers_in
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.placement import FIRST, LLM

PICKLING_ERRORS = (pickle.PicklingError, TypeError, AttributeError)
_TOWER_OUTPUTS = {"last_hidden_state", "hidden_states", "attentions"}
_NOTHING = torch.empty(0, device="cpu")
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout, torch.dropout)
_RATES = {F.scaled_dot_product_attention: 4, F.multi_head_attention_forward: 10}  # the position of dropout_p


class _Stop(BaseException):
    """Ends a forward at the stage's boundary. The model's own ``try`` blocks let it through."""


@dataclass
class _TensorMeta:
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Alias(torch.autograd.Function):
    """The same data as a received leaf, on which in-place operations are allowed."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def argument_containers(arguments: Arguments) -> Containers:
    return containers_in((("argument", key), value) for key, value in arguments.named().items())


class Stage(Handler):
    """One forward of one chunk. It handles that chunk's backward too, in which checkpointing calls layers again.

    Attributes:
        recompute: Wraps a layer that is to keep no activations.
        hidden_shape: That of the first own layer's input.
    """

    runs_task = True

    def __init__(self, tools: Tools, index: int, received: StageOutput) -> None:
        assert received.job is not None
        self._tools, self._received, self.job = tools, received, received.job
        chunks = tools.spec.chunks(tools.placement, self.job.part)
        self.chunk, self._first, self._last = chunks[index], index == 0, index == len(chunks) - 1
        self._state, self._tp_group = tools.states[self.job.part], tools.tp_groups.get(self.job.part)
        self.recompute: Callable[[int, Function], Function] = lambda index, real: real
        self.hidden_shape: tuple[int, ...] = ()
        self._computed = 0
        self._output = StageOutput(self.job, layers=dict(received.layers), firsts=list(received.firsts))
        self._views: list[Snapshot] = []
        self._given: Any = {}
        self._changes = True  # whether it changes the part's state, until that is known
        self._on_entry: Callable[[], None] = lambda: None
        self._entry: int | None = None
        self._reading: TorchFunctionMode | None = None  # for the code around the layers, which every stage repeats
        self._reached, self._firsts, self._recomputing = -1, 0, False

    @property
    def is_complete(self) -> bool:
        """Whether the forward ran each of the chunk's layers once."""
        return self._computed == len(self._tools.spec.parts[self.job.part].layers[self.chunk.start : self.chunk.stop])

    def forward(self, on_entry: Callable[[], None] = lambda: None) -> StageOutput:
        """``on_entry`` is called where the chunk's own work starts."""
        job, output, self._on_entry = self.job, self._output, on_entry
        host_values.adopt((copied := job.arguments.map(Tensor.clone)).tensors, job.twins)
        arguments, self._given = copied.unpack()
        if not job.hooks <= self._state.known_hooks:
            raise OptimusError(
                f"A hook inside {title(job.part)} was registered during the step or on some ranks only, but its layers "
                "run on other ranks. Register it on every rank before the step, or use Plan(pp=1)."
            )
        if self._tp_group is not None and arguments.kwargs.get("output_attentions"):
            raise OptimusError("output_attentions=True would show one rank's heads only. Use tp=1 for it.")
        with self._state.as_set(self._given) as view:
            self._views = [view, Snapshot(argument_containers(arguments))]
            watch = TensorWatch(self._state, view, thorough=job.inspect)
            try:
                self._run(arguments)
                self._note_effects(watch)
            except NeedLayers as need:
                output.retry = Retry("layers", need.layers)
            except (RuntimeError, ValueError, TypeError, LookupError, AssertionError) as error:
                if not self._blames_division(error):
                    raise
                output.retry = Retry("error")
            finally:
                if self._changes:
                    view.restore()
                self._views, self._recomputing, self._output = [], True, StageOutput(None)
            if output.retry is not None:
                self._take_back(watch)
                return StageOutput(None, retry=output.retry)
        effects = {"left": output.left, "stateful": output.stateful, "injects": output.injects}
        return output if output.result is None else StageOutput(None, result=output.result, **effects)  # type: ignore[arg-type]

    def backward(self, outputs: list[Tensor], gradients: list[Tensor]) -> None:
        try:
            with handled_by(self), self._tools.modes.applied(self.job.mode), self._state.as_set(self._given) as view:
                torch.autograd.backward(outputs, gradients)
                if self._changes:  # a recomputation has changed it again
                    view.restore()
        except _Stop:
            raise OptimusError(
                f"One checkpoint() call spans the stage boundary before layer {self.chunk.stop} of "
                f"{title(self.job.part)}. Checkpoint each layer by itself, or move the boundary with Plan(layers=)."
            ) from None

    def entry(self, path: str, real: Function, arguments: Arguments) -> Any:
        """Only the first stage holds a ``first`` module that the decoder calls, so its result travels on."""
        if self.job.part != LLM or self._tools.spec.entries[path].part != FIRST or self._recomputing:
            return arguments.to(real)
        self._firsts += 1
        if self._firsts <= len(self._received.firsts):
            result = _copy(self._received.firsts[self._firsts - 1])
        else:
            result = arguments.to(real)
            self._output.firsts += [] if self._last else [_kept(result)]
        self._tools.seeder.seed_torch(mix(self.job.seed, self._firsts, 2))
        return result

    def layer(self, part: str, index: int, real: Function, arguments: Arguments) -> Any:
        if part != self.job.part:
            return arguments.to(real)
        if index <= self._reached and not (self._recomputing or (self._first and self._last)):
            cause = f"The forward of {title(part)} runs layer {index} again or out of turn, so it cannot be cut."
            raise OptimusError(f"{cause} Use Plan(pp=1) for it.")
        self._reached = max(index, self._reached)
        key, hidden = hidden_argument(real, arguments)
        seeder = self._tools.seeder
        if index < self.chunk.start:
            result = self._skip(index, hidden, arguments)
        else:
            if self._entry is None:
                self._enter(index)
            if index == self._entry and self._received.hidden is not None:
                arguments = arguments.replace({key: (hidden := self._activation())})
            if index >= self.chunk.stop:
                self._stop_at_boundary(hidden)
            if lacking := layers_in(arguments):
                raise NeedLayers(lacking)
            # A seed for each layer makes dropout masks differ between layers, and not depend on the cut.
            seeder.seed_torch(mix(self.job.seed, index, 0))
            with unwatched(self._reading):
                result = arguments.to(real) if self._recomputing else self._compute(index, real, arguments, hidden)
        seeder.seed_torch(mix(self.job.seed, index, 1))
        return result

    def collective(self, name: str) -> None:
        raise collective_refusal(name, f"inside {title(self.job.part)}")

    def _run(self, arguments: Arguments) -> None:
        tools, job, reading = self._tools, self.job, host_values.reading() if self.job.twins else nullcontext()
        self._reading = reading if isinstance(reading, TorchFunctionMode) else None
        try:
            with handled_by(self), tools.modes.applied(job.mode), job.numerics.applied(tools.device), reading:
                tools.seeder.seed_all(job.seed)
                if self._first:
                    self._on_entry()
                if isinstance(job.entry, str):
                    self._finish(arguments.to(tools.router.real[job.entry]))
                else:
                    self._finish(run_links(self, tools.router, job.part, self.chunk.start, *arguments.args))
        except _Stop:
            pass

    def _enter(self, index: int) -> None:
        """The code up to here has run on an earlier stage already, so what it changed there counts instead."""
        self._entry = index
        if self._first:
            return
        if (left := self._received.left) is not None:
            for view in self._views:
                view.restore()
                apply_changes(_copy(left), view.containers)
        self._on_entry()

    def _activation(self) -> Tensor:
        hidden, length = _Alias.apply(self._received.hidden), self._received.length
        return hidden if self._tp_group is None or length is None else Shard.of(hidden, self._tp_group, length)

    def _compute(self, index: int, real: Function, arguments: Arguments, hidden: Tensor) -> Any:
        """Later stages skip this layer, so keep what they need to act as if they had run it."""
        self._computed, real, shape = self._computed + 1, self.recompute(index, real), hidden.shape
        self.hidden_shape = self.hidden_shape or tuple(shape)
        if self._last:
            return arguments.to(real)
        shared = Snapshot(found) if (found := _shared(arguments)) else None
        result = arguments.to(real)
        changes, carried = shared and shared.changes(), self.job.carry is None or index in self.job.carry
        like_input = isinstance(result, Tensor) and (result.shape, result.dtype) == (shape, hidden.dtype)
        if changes or carried or not like_input:
            kept = result if carried else _map_hidden(result, Tensor, lambda t: _TensorMeta(tuple(t.shape), t.dtype))
            self._output.layers[index] = _kept((kept, changes))
        return result

    def _skip(self, index: int, hidden: Tensor, arguments: Arguments) -> Any:
        result: Any = _TensorMeta(tuple(hidden.shape), hidden.dtype)
        if index in self._received.layers:
            result, changes = _copy(self._received.layers[index])
            if changes and not self._recomputing:
                apply_changes(changes, _shared(arguments))
        return _map_hidden(result, _TensorMeta, lambda m: Skipped.like(m.shape, m.dtype, self._tools.device, index))

    def _stop_at_boundary(self, hidden: Tensor) -> None:
        if isinstance(hidden, Skipped):
            raise NeedLayers(hidden.layers)
        if self._tp_group is None or self._recomputing:
            self._output.hidden = hidden
        else:
            self._output.hidden, self._output.length = own_part(hidden, self._tp_group), hidden.shape[SEQUENCE]
        if not isinstance(self.job.entry, str):  # a chain's first argument has served
            structure, (_, *others) = self.job.arguments
            twins = tuple(twin for twin in self.job.twins if twin[0])
            self._output.job = self.job._replace(arguments=Packed(structure, [_NOTHING, *others]), twins=twins)
        raise _Stop

    def _finish(self, result: Any) -> None:
        """A result leaves out what no step is likely to use, and what this stage lacks."""
        listing, entries = self._tools.spec.parts[self.job.part].listing, children(result) or {}
        features = isinstance(listing, FoundEncoder) and self.job.entry in listing.entries
        if features and "pooler_output" in entries and not self.job.tower:
            omitted = {key: map_leaves(_omitted, entries[key]) for key in _TOWER_OUTPUTS & {*entries}}
            result = rebuild(result, entries | omitted)

        def sendable(leaf: Any) -> Any:
            return (
                _omitted(leaf, leaf.layers) if isinstance(leaf, Skipped) else Unavailable() if is_cache(leaf) else leaf
            )

        self._output.result = self._packed(map_leaves(sendable, result))

    def _packed(self, value: Any) -> Packed | None:
        try:
            packed = pack(value)
        except PICKLING_ERRORS:
            self._output.retry = Retry("unpicklable")
            return None
        if lacking := layers_in(list(packed.tensors)):
            raise NeedLayers(lacking)
        return packed.map(whole)

    def _note_effects(self, watch: TensorWatch) -> None:
        job, output, (buffers, others) = self.job, self._output, watch.changed()
        if (buffers or others) and not job.plain:
            output.retry = Retry("state")
        changes = {path: change for view in self._views for path, change in view.changes().items()}
        self._changes = bool(changes)
        output.left = self._packed(changes) if changes else None
        if (others and job.plain) or (self._tp_group is not None and output.left and output.left.tensors):
            raise OptimusError(
                f"A layer or hook of {title(job.part)} {'edits a tensor in place' if others else 'stores a tensor'} "
                "on the ranks that run it, where the step would miss it. Return the value beside the hidden state, "
                "or use Plan(pp=1, tp=1)."
            )
        output.stateful = self._received.stateful or buffers or bool(changes)
        outputs = [output.hidden] if output.hidden is not None else list(output.result.tensors if output.result else ())
        injects = (job.inspect or job.plain) and any(map(injects_gradient, graph_nodes(outputs)))
        output.injects = self._received.injects or injects

    def _take_back(self, watch: TensorWatch) -> None:
        if any(watch.changed()) and not watch.restore():
            raise OptimusError(
                f"A large buffer of {title(self.job.part)} has started to change, in a call that was already divided. "
                "Let it change from the first step on, or take the module out of the Layout."
            )

    def _blames_division(self, error: Exception) -> bool:
        """Tensor-parallel ranks must all give up at the same place, which only an error of shapes is sure to be."""
        if not self.job.tentative or isinstance(error, OptimusError | torch.OutOfMemoryError):
            return False
        return self._tp_group is None or "shape" in str(error) or "size" in str(error)


def _omitted(leaf: Any, layers: frozenset[int] | None = None) -> Omitted:
    return Omitted(layers, getattr(leaf, "shape", ()))


def _copy(packed: Packed) -> Any:
    """A value of the stage's own, which the model may edit in place."""
    return packed.map(Tensor.clone).unpack()


def _kept(value: Any) -> Packed:
    """A value as it is now, for later stages."""
    return pack(value).map(lambda tensor: whole(tensor).clone())


def _shared(arguments: Arguments) -> Containers:
    """The lists and dictionaries through which a layer may pass something to later ones, or to the model's output."""
    others = [entry for entry in arguments.named().items() if not isinstance(entry[1], Tensor)]
    collector = output_collector()
    return containers_in([*others, (None, collector)]) if others or collector else {}


def _map_hidden(result: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    """Apply a function to the hidden state that a layer returns, by itself or ahead of other values."""
    if isinstance(result, kind):
        return function(result)
    if isinstance(result, tuple | list) and result and isinstance(result[0], kind):
        return rebuild(result, dict(enumerate(result)) | {0: function(result[0])})
    return result


class _WithoutDropout(TorchFunctionMode):
    """Eval mode would also hide whatever couples samples in training alone."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0]
        if (place := _RATES.get(func)) is not None and len(args) > place:
            args = (*args[:place], 0.0, *args[place + 1 :])
        return func(*args, **kwargs | ({"dropout_p": 0.0} if place and "dropout_p" in kwargs else {}))


def run_checks(tools: Tools, chunk: int, checks: list[StageOutput]) -> list[StageOutput]:
    """Run the whole call and its microbatches, without gradients or dropout, to check a division."""
    if not checks:
        return []
    with without_dispatch_modes(), torch.compiler.set_stance("force_eager"), _WithoutDropout():
        return [check if check.job is None else Stage(tools, chunk, check).forward() for check in checks]
