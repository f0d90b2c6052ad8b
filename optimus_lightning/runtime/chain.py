"""Layers that a step calls itself, with no module around the loop.

Each returns a placeholder. Calls that pass it straight on form one chain, which travels as one call of the part.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.internals import tree_map_only, without_dispatch_modes
from optimus_lightning.model.modes import Context, Numerics
from optimus_lightning.model.state import Changes, Snapshot, containers_in, same_changes
from optimus_lightning.model.trees import Arguments, Function, function_name, pack, tensors_in
from optimus_lightning.runtime.deferred import Deferred, Registry
from optimus_lightning.runtime.routing import Handler, Router, handled_by


class Link(NamedTuple):
    """Calls of ``layers`` in turn, with the same ``arguments`` and the hidden state at ``key``.

    It is ``wanted`` if the step holds the last one's output.
    """

    layers: tuple[int, ...]
    arguments: Arguments
    key: int | str
    checkpointed: bool
    wanted: bool = False

    def is_like(self, other: "Link") -> bool:
        ours, theirs = self.arguments.named(), other.arguments.named()
        same = ours.keys() == theirs.keys() and all(value is theirs[key] for key, value in ours.items())
        return same and (self.key, self.checkpointed) == (other.key, other.checkpointed)


class Form(NamedTuple):
    """What a layer returns: a hidden state like its input, in a ``container`` with the ``rest`` if it has one."""

    container: type | None
    rest: tuple[Any, ...]

    @classmethod
    def of(cls, result: Any, shape: torch.Size) -> "Form | None":
        """None for a result that no placeholder can stand for."""
        first, *rest = result if type(result) in (tuple, list) and result else (result,)
        if not isinstance(first, Tensor) or first.shape != shape or any(part is not None for part in rest):
            return None
        return cls(None if first is result else type(result), tuple(rest))

    def around(self, hidden: Tensor) -> Any:
        return hidden if self.container is None else self.container((hidden, *self.rest))


def run_links(handler: Handler, router: Router, part: str, start: int, hidden: Tensor, *links: Link) -> dict[int, Any]:
    """The wanted results, by layer. No code lies between the layers, so those before ``start`` are left out."""

    def call(link: Link, layer: int, hidden: Tensor) -> Any:
        return handler.layer(part, layer, router.real[part, layer], link.arguments.replace({link.key: hidden}))

    results, result = {}, hidden
    for link in links:
        for layer in link.layers:
            if layer >= start or (link.wanted and layer == link.layers[-1]):
                run, hidden = partial(call, link, layer), result if isinstance(result, Tensor) else result[0]
                result = checkpoint(run, hidden, use_reentrant=False) if link.checkpointed else run(hidden)
        if link.wanted:
            results[link.layers[-1]] = result
    return results


class Chain:
    """``call`` runs the part on the hidden state and the links, under the chain's ``context``."""

    def __init__(self, part: str, hidden: Tensor, context: Context, call: Callable[..., Any]) -> None:
        self.part, self.context, self._hidden, self._call = part, context, hidden, call
        self._links: list[Link] = []
        self._placeholders: list[weakref.ref[Deferred]] = []
        self._results: dict[int, Any] | None = None

    def continues(self, part: str, layer: int, hidden: Tensor, numerics: Numerics, given: Changes) -> bool:
        is_open = self._results is None and (part, numerics) == (self.part, self.context.numerics)
        is_open = is_open and same_changes(given, self.context.given)
        return is_open and self._placeholders[-1]() is hidden and layer > self._links[-1].layers[-1]

    def defer(self, link: Link, hidden: Tensor, form: Form, registry: Registry) -> Any:
        """Add a layer, and return what stands for its result."""
        fetch = partial(self._fetch, link.layers[0], form, hidden.shape)
        placeholder = Deferred.of(fetch, registry, hidden, hidden.shape)
        self._links.append(link)
        self._placeholders.append(weakref.ref(placeholder))
        return form.around(placeholder)

    def end_with(self, link: Link) -> Any:
        """Add a layer, and return its real result."""
        self._links.append(link._replace(wanted=True))
        return self._run()[link.layers[0]]

    def _run(self) -> dict[int, Any]:
        if self._results is None:
            held = [placeholder() is not None for placeholder in self._placeholders] + [True]
            links: list[Link] = []
            for link, wanted in zip(self._links, held, strict=False):
                joins = links and not links[-1].wanted and links[-1].is_like(link)
                links.append(link._replace(layers=(links.pop().layers if joins else ()) + link.layers, wanted=wanted))
            while not links[-1].wanted:
                links.pop()
            with torch.set_grad_enabled(self.context.numerics.grad):  # a view, which only the first stage gets
                hidden = self._hidden.view_as(self._hidden)
            self._results = self._call(Arguments((hidden, *links), {}))
            del self._hidden, self._call
        return self._results

    def _fetch(self, layer: int, form: Form, shape: torch.Size) -> Tensor:
        result = self._run()[layer]
        if Form.of(result, shape) != form:
            raise OptimusError(
                f"Layer {layer} returns another shape or structure than before, after the step has gone on with a "
                "placeholder for it. Put the loop over the layers in a module of its own."
            )
        return result if form.container is None else result[0]


def probe(layer: nn.Module, real: Function, arguments: Arguments, shape: torch.Size) -> Form | None:
    """Run a layer on the meta device. None if that fails, or if the layer leaves something that the step may read."""
    state = Snapshot(containers_in([*enumerate(layer.modules()), ("code", type(layer).forward)]))
    try:
        with internals.without_subclasses():
            arguments = pack(arguments).map(_to_meta).unpack()
        shared = Snapshot(containers_in(arguments.named().items()))
        with without_dispatch_modes(), handled_by(Handler()), torch.compiler.set_stance("force_eager"):  # noqa: SIM117
            with torch.no_grad(), _OnMeta():
                result = arguments.to(real)
        return None if state.changes() or shared.changes() else Form.of(result, shape)
    except Exception:  # if the layer itself is at fault, its real call will say so
        return None
    finally:
        state.restore()


def _to_meta(tensor: Tensor) -> Tensor:
    """Autocast does not act on the meta device, so one type takes the place of all."""
    return torch.empty(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype, device="meta")


class _OnMeta(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        real = (not tensor.is_meta or type(tensor) is not Tensor for tensor in tensors_in((args, kwargs)))
        if function_name(func) != "device" and any(real):
            args, kwargs = tree_map_only(Tensor, _to_meta, (args, kwargs))
        return func(*args, **kwargs)
