"""What the layers, columns, rows and vocabulary of a split module do during a step."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimus_lightning import internals
from optimus_lightning.distributed.tensor.experts import RouterOutputs, dispatch, on_all_tokens
from optimus_lightning.distributed.tensor.group import TensorGroup, runner
from optimus_lightning.distributed.tensor.guards import check_layer, in_step
from optimus_lightning.distributed.weights import ModelWeights
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import bounds
from optimus_lightning.model.patching import Patch, Route, patched
from optimus_lightning.model.seeding import Seeder, mix
from optimus_lightning.model.shard import SEQUENCE, VOCABULARY, Shard, own_part, whole, within
from optimus_lightning.model.spec import ModelSpec, all_modules, entry_of
from optimus_lightning.model.splitting import Splitting
from optimus_lightning.model.trees import Arguments, Function, hidden_argument, tensors_in
from optimus_lightning.schedule.placement import FIRST, LAST, LLM

_ROUNDS = 4
_unwatched = internals.without_subclasses  # a split weight raises on any use outside its own module


class _Layer(threading.local):
    """The call of a layer that a thread is in, or whose backward it is in: checkpointing runs parts of it again."""

    length: int | None = None
    unsplit = False  # it runs on all tokens and makes no collectives
    seed = 0
    gathered: tuple[Tensor, int, Tensor] | None = None  # the latest column's input, its version, and the gathered whole


class SplitModule:
    """Between the layers, a hidden state is a :class:`Shard`. It is made whole after the last, where the
    model's own code is sure to need that.

    With several ``rounds``, a row takes its tokens in as many parts, and each part travels while the next is computed.
    """

    def __init__(self, splitting: Splitting, tp_group: TensorGroup, seeder: Seeder, rounds: int) -> None:
        self.splitting, self.tp_group, self._seeder, self._rounds = splitting, tp_group, seeder, rounds
        # The layers of other stages keep their whole shapes, on the meta device.
        held = set(all_modules(layer for layer in splitting.layers if not any(p.is_meta for p in layer.parameters())))
        self._heads = [(owner, name) for owner, name in splitting.heads if owner in held]
        self._inside = {part for region in splitting.regions for part in region.modules() if part is not region}
        columns = set(splitting.columns)
        self._divided = {region for region in splitting.regions if not columns.isdisjoint(region.modules())}
        self._numbers = {part: number for layer in splitting.layers for number, part in enumerate(layer.modules())}
        self._kinds = {layer: tuple(map(type, layer.children())) for layer in splitting.layers}
        self._experts_in = {module: experts.number for module, experts in splitting.experts.items()}
        self._now = _Layer()
        self._checked: set[Any] = set()  # the kinds of layer
        shared = (experts for module, experts in splitting.experts.items() if module in held)
        self._heads += [(module, "num_experts") for experts in shared for module in experts.modules]

    def head_counts(self) -> list[Patch]:
        return [(owner, name, getattr(owner, name) // self.tp_group.tp_size) for owner, name in self._heads]

    def routes(self) -> Iterator[Route]:
        splitting = self.splitting
        yield from ((linear, "forward", functools.partial(self._bias_once, linear)) for linear in splitting.biased)
        for modules, role in (
            (splitting.columns, self._column),
            (splitting.rows, self._row),
            (splitting.regions, self._region),
            (splitting.experts, self._experts),
            (splitting.embeddings, self._embedding),
            (splitting.outputs, self._output),
            (splitting.layers, self._layer),
        ):
            yield from ((*entry_of(module), functools.partial(role, module)) for module in modules)

    def _layer(self, layer: nn.Module, real: Function, call: Arguments) -> Any:
        _, hidden = hidden_argument(real, call)
        if hidden.is_meta:  # only the result's shape is wanted
            return self._unsplit(real, call)
        if (kind := self._kinds[layer]) not in self._checked and hidden.numel():
            self._checked.add(kind)
            seed, routers = torch.initial_seed(), RouterOutputs()
            split, unsplit = functools.partial(self._split, real), functools.partial(self._unsplit, real)
            check_layer(layer, self.splitting, self.tp_group, call, split, unsplit)
            self._seeder.seed_torch(seed)
            routers.forget()
        result = self._split(real, call)
        return _map_first(result, whole) if layer is self.splitting.layers[-1] else result

    def _unsplit(self, real: Function, call: Arguments) -> Any:
        with patched([(self._now, "unsplit", True)]):
            return real(*call.args, **call.kwargs)

    def _split(self, real: Function, call: Arguments) -> Any:
        hidden, now = hidden_argument(real, call)[1], self._now
        length, part = hidden.shape[SEQUENCE], own_part(hidden, self.tp_group)
        args, kwargs = _replace(call, hidden, part)
        if (extra := _layer_input(real, call)) is not None:
            args, kwargs = _replace(Arguments(args, kwargs), extra, own_part(extra, self.tp_group))
        context = {"length": length, "seed": torch.initial_seed(), "gathered": None}
        with runner().divided(), patched((now, *entry) for entry in context.items()):
            self._reseed(None, alike=False)
            routers = RouterOutputs()
            result = real(*args, **kwargs)
            routers.gather(self.tp_group, part, length)

        def as_shard(output: Tensor) -> Tensor:
            if output.shape[:-1] != part.shape[:-1]:
                raise OptimusError("Under tensor parallelism, a layer must return as many tokens as it got. Use tp=1.")
            if output.requires_grad:
                output.register_hook(lambda _: vars(now).update(context))
            return Shard.of(output, self.tp_group, length)

        return _map_first(result, as_shard)

    def _reseed(self, module: nn.Module | None, alike: bool) -> None:
        """Use one seed across TP ranks for replicated tensors, and one per rank for sharded ones."""
        if not self._now.unsplit:
            number = 0 if module is None else self._numbers[module]
            self._seeder.seed_torch(mix(self._now.seed, number, 0 if alike else 1 + self.tp_group.tp_rank))

    def _gather(self, part: Tensor) -> Tensor:
        if self._now.length is None:
            raise OptimusError("The step calls a part of a layer by itself, which tensor parallelism cannot split.")
        return self.tp_group.gather(part, SEQUENCE, self._now.length)

    def _region(self, module: nn.Module, real: Function, call: Arguments) -> Any:
        if self._now.unsplit or module in self._inside:
            return real(*call.args, **call.kwargs)
        part = hidden_argument(real, call)[1]
        args, kwargs = _replace(call, part, self._gather(part))
        self._reseed(module, alike=True)
        with runner().divided(module in self._divided):
            result = real(*args, **kwargs)
        self._reseed(module, alike=False)
        return _map_first(result, lambda output: own_part(output, self.tp_group))

    def _column(self, module: Any, real: Function, call: Arguments) -> Any:
        now, (key, given) = self._now, hidden_argument(real, call)
        if now.unsplit or module in self._inside:
            inputs = whole(given)
        else:
            version = 0 if given.is_inference() else internals.version(given)
            if now.gathered is None or now.gathered[0] is not given or now.gathered[1] != version:
                now.gathered = (given, version, self._gather(given))
            inputs = now.gathered[2]
        args, kwargs = call.replace({key: inputs})
        self._reseed(module, alike=True)  # for the dropout of a LoRA adapter
        with _unwatched():
            result = real(*args, **kwargs)
        self._reseed(module, alike=False)
        if module in self.splitting.whole_features and not now.unsplit:
            return self.tp_group.gather(result, VOCABULARY, module.out_features)
        return result

    def _row(self, module: nn.Module, real: Function, call: Arguments) -> Any:
        key, given = hidden_argument(real, call)

        def product(inputs: Tensor) -> Tensor:
            args, kwargs = call.replace({key: inputs})
            with _unwatched():
                return real(*args, **kwargs)

        if self._now.unsplit:
            return product(given)
        self._now.gathered, length = None, given.shape[SEQUENCE]
        if module in self.splitting.whole_features:
            given = given[..., slice(*bounds(given.shape[-1], self.tp_group.tp_rank, self.tp_group.tp_size))]
        if 1 < self._rounds <= length // self.tp_group.tp_size:
            part = self.tp_group.scatter_product(product, given, SEQUENCE, self._rounds)
        else:
            part = self.tp_group.scatter(product(given), SEQUENCE)
        return Shard.of(part, self.tp_group, length) if module in self._inside else part

    def _experts(self, module: nn.Module, real: Function, call: Arguments) -> Tensor:
        run = on_all_tokens if self._now.unsplit else dispatch
        return run(real, self.tp_group, self._experts_in[module], *call.named().values())

    def _bias_once(self, linear: nn.Linear, real: Function, call: Arguments) -> Tensor:
        """Add the bias on one TP rank. The others add a zero, so that all backwards make the same collectives."""
        adds = self._now.unsplit or not self.tp_group.tp_rank
        return F.linear(next(tensors_in(call)), linear.weight, linear.bias if adds else linear.bias * 0)

    def _embedding(self, module: Any, real: Function, call: Arguments) -> Tensor:
        ids, padding = next(tensors_in(call)), module.padding_idx
        start, stop = bounds(module.num_embeddings, self.tp_group.tp_rank, self.tp_group.tp_size)
        here = within(ids, start, stop, module.num_embeddings)
        padding = padding - start if padding is not None and start <= padding < stop else None
        with runner().divided(), _unwatched(), patched([(module, "padding_idx", padding)]):
            rows = real(torch.where(here, ids - start, 0))
        return self.tp_group.sum(torch.where(here.unsqueeze(-1), rows, 0))

    def _output(self, module: Any, real: Function, call: Arguments) -> Tensor:
        hidden = whole(next(tensors_in(call)))
        with runner().divided(), _unwatched():
            logits = real(hidden)
        return self.tp_group.gather(logits, VOCABULARY, module.out_features)


class TensorParallel:
    """This rank's tensor-parallel modules, and for each split part the group that splits it."""

    def __init__(self, spec: ModelSpec, model_weights: ModelWeights, seeder: Seeder, overlapped: bool) -> None:
        """``overlapped`` hides traffic behind the module's own products, where no encoder work would overlap it."""
        self.groups = {name: TensorGroup(communicator) for name, communicator in model_weights.groups.tp_groups.items()}
        rounds, split = _ROUNDS if overlapped else 1, ((spec.parts[name].splitting, name) for name in self.groups)
        self._modules = [SplitModule(how, self.groups[name], seeder, rounds) for how, name in split if how is not None]
        self.groups |= dict.fromkeys((FIRST, LAST), self.groups[LLM]) if LLM in self.groups else {}
        self._split = [(w.name, w.parameter) for w in model_weights.weights if w.part.split and not w.parameter.is_meta]

    @contextmanager
    def in_batch(self) -> Iterator[None]:
        """Between batches the head counts are whole, as hooks may run the whole model there."""
        with patched(count for module in self._modules for count in module.head_counts()), in_step(self._split):
            yield

    def routes(self) -> Iterator[Route]:
        return (route for module in self._modules for route in module.routes())


def _layer_input(real: Function, call: Arguments) -> Tensor | None:
    """What Gemma adds to each layer's tokens beside the hidden state."""
    names = inspect.signature(real).parameters if len(call.args) > 1 else ()
    return (dict(zip(names, call.args, strict=False)) | call.kwargs).get("per_layer_input")


def _replace(call: Arguments, old: Tensor, new: Tensor) -> Arguments:
    args = tuple(new if value is old else value for value in call.args)
    return Arguments(args, {key: new if value is old else value for key, value in call.kwargs.items()})


def _map_first(result: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Apply a function to the hidden state that a module returns, by itself or ahead of other values."""
    if isinstance(result, Tensor):
        return function(result)
    if type(result) not in (tuple, list) or not result or not isinstance(result[0], Tensor):
        raise OptimusError(
            "Under tensor parallelism, a layer and the modules that hold its columns must return the hidden state, "
            f"or a tuple that starts with it, not a {type(result).__name__}."
        )
    return type(result)([function(result[0]), *result[1:]])
