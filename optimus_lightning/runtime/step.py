"""The user's step for one batch, run once on a thread that is suspended while its calls travel."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from optimus_lightning import internals
from optimus_lightning.distributed.coroutine import Coroutine
from optimus_lightning.errors import OptimusError
from optimus_lightning.model import host_values
from optimus_lightning.model.effects import adds_term, injects_gradient
from optimus_lightning.model.flops import FlopCounter
from optimus_lightning.model.modes import Context, Numerics
from optimus_lightning.model.pretrained import without_packing
from optimus_lightning.model.seeding import mix
from optimus_lightning.model.sizes import Guess
from optimus_lightning.model.state import is_cache
from optimus_lightning.model.trees import Arguments, Function, Packed, hidden_argument, map_tensors
from optimus_lightning.runtime.call import Call, say_whole, why_whole
from optimus_lightning.runtime.chain import Chain, Form, Link, probe
from optimus_lightning.runtime.deferred import Deferred, Registry, resolve, whole_graph
from optimus_lightning.runtime.dispatch import CallShape, Dispatch, backward_in_step
from optimus_lightning.runtime.logits import Heads
from optimus_lightning.runtime.loss import LossWatch, LossWeight, given_weight
from optimus_lightning.runtime.routing import Handler, collective_refusal, handled_by, unwatched
from optimus_lightning.runtime.shortcuts import title
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.placement import FIRST, LAST, LLM


class Step(Handler):
    """One batch's step, which ``function`` runs. If it ``trains``, it returns the loss, or a dictionary with it.

    Attributes:
        waiting: The call, or the name of the collective, at which it is suspended.
        calls: Those that it has made, without the attempts that it threw away.
        unanswered: The dispatches whose backward has yet to run.
        weight: That of its loss, or None if it counts as under DDP.
        held: Whether its backward has to wait until all ranks have their losses.
        seeded: Whether the loss's backward has run.
    """

    def __init__(
        self, tools: Tools, function: Callable[[], Any], batch: Any, seed: int, trains: bool, option: LossWeight = None
    ) -> None:
        self.tools, self.batch, self.trains, self._seed, self._option = tools, batch, trains, seed, option
        with host_values.reading():
            self.guess = Guess.of(batch, tools.spec)
        self.waiting: Dispatch | str | None = None
        self.calls: list[CallShape] = []
        self.unanswered: list[Dispatch] = []
        self.deferred: Registry = []
        self.output: Any = None
        self.weight = given_weight(option, batch)
        self.held = self.seeded = False
        self.counter: FlopCounter | None = None
        self.mode, self._dtype = tools.modes.current, torch.get_default_dtype()
        self._loss: Tensor | None = None
        heads = Heads(tools.vocabularies, self.deferred) if tools.shortcuts.defers_logits else None
        self._watch: LossWatch | None = LossWatch(heads) if trains else None
        self._chain: Chain | None = None
        self._packing: Mapping[str, Any] = {}  # the keywords of the Hugging Face model's latest call
        self._inlined = self._resumed_at = 0
        self._made = dict.fromkeys(tools.spec.parts, 0)
        self._shares_graph = self._staying = False
        stream = torch.cuda.current_stream(tools.device) if tools.device.type == "cuda" else None
        modes = internals.function_modes(), internals.dispatch_modes()
        inherited = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), *modes
        self._thread = Coroutine(partial(self._run, function, *inherited), stream)

    @property
    def done(self) -> bool:
        return self._thread.done

    @property
    def pending(self) -> bool:
        """Whether any of its backward is left."""
        return self.trains and (not self.seeded or bool(self.unanswered))

    @property
    def typical_weight(self) -> float:
        """About what its loss's weight will be, to within a small factor."""
        return sum(self.guess.lengths) if self._option in (None, "tokens") else self.weight or 1.0

    def resume(self) -> None:
        """Run to the next call or collective, or to the end."""
        self.waiting = None
        with self._own_globals():
            self._thread.resume()

    def abandon(self) -> None:
        with self._own_globals():
            self._thread.abandon()

    def backward(self, seed: float, in_lockstep: bool) -> None:
        """That of the loss, as far as the results of the calls. A batch of weight 0 adds nothing, even if it is NaN."""
        loss, self._loss, self.seeded = self._loss, None, True
        if seed and loss is not None and loss.requires_grad:
            with self.in_backward(in_lockstep):
                backward_in_step([loss], [torch.full_like(loss, seed)], retain=self._shares_graph)

    @contextmanager
    def in_backward(self, in_lockstep: bool = False) -> Iterator[None]:
        if self.counter is not None:
            self.counter.start_backward()
        tools = self.tools
        with handled_by(_Backward(tools, in_lockstep)), tools.modes.applied(self.mode), self.counter or nullcontext():
            yield

    # On the step's own thread

    def entry(self, path: str, real: Function, arguments: Arguments) -> Any:
        tools, part = self.tools, self.tools.spec.entries[path].part
        if part in tools.spec.encoders:
            arguments = without_packing(arguments, self._packing)
        generating = not torch.is_grad_enabled() and any(map(is_cache, arguments.kwargs.values()))
        stays = part in tools.local and (part in (FIRST, LAST) or generating or _checkpointed())
        if self._inlined or self._staying or stays:
            return self.inline(partial(arguments.to, real))
        context = Context(Numerics.now(tools.device), tools.modes.read(), tools.states[part].set_by_step())
        return self._call(part, path, context, arguments)

    def layer(self, part: str, index: int, real: Function, arguments: Arguments) -> Any:
        tools = self.tools
        if self._inlined or self._staying or (part in tools.local and _checkpointed()):
            return self.inline(partial(arguments.to, real))
        if part in tools.local and not isinstance(next(iter(arguments.named().values()), None), Tensor):
            say_whole(tools, part, "its layers do not take a hidden state first")
            return self.inline(partial(arguments.to, real))
        with self.unwatched():
            (key, hidden), chain = hidden_argument(real, arguments), self._chain
            link = Link((index,), map_tensors(resolve, arguments.replace({key: None})), key, _checkpointed())
            module, numerics = tools.spec.parts[part].layers[index], Numerics.now(tools.device)
            given = tools.states[part].set_by_step()
            continues = chain is not None and chain.continues(part, index, hidden, numerics, given)
            if chain is None or not (continues and tools.modes.holds_in(module, chain.context.mode)):
                context = Context(numerics, tools.modes.read(), given)
                if part in tools.local and (reason := why_whole(tools, part, given)):
                    say_whole(tools, part, reason)
                    return self.inline(partial(arguments.to, real))
                chain = self._chain = Chain(part, resolve(hidden), context, partial(self._call, part, None, context))
            kind, forms = (part, index, hidden.ndim, len(arguments.args), *arguments.kwargs), tools.shortcuts.forms
            if kind not in forms and not tools.states[part].hooks():
                forms[kind] = probe(module, real, arguments, hidden.shape)
            if (form := forms.get(kind)) is not None and part not in tools.shortcuts.stateful:
                return chain.defer(link, hidden, form, self.deferred)
            shape, left = hidden.shape, tools.shortcuts.left
            del hidden, arguments  # or the chain would fetch that hidden state too
            result = chain.end_with(link)
            forms[kind] = Form.of(result, shape) if tools.shortcuts.left == left else None
            return result

    def model(self, real: Function, arguments: Arguments) -> Any:
        self._packing = arguments.kwargs
        return arguments.to(real) if self._watch is None else self._watch.run_model(real, arguments)

    def collective(self, name: str) -> None:
        self.held, self.waiting = True, name
        # Its backward may need all ranks at once, which is so only for the code after the last call that travels.
        self._staying = self.tools.local.issuperset(self.tools.spec.parts)
        self._thread.pause()

    def await_call(self, dispatch: Dispatch, arguments: Packed) -> None:
        self.held |= any(map(injects_gradient, whole_graph(list(arguments.tensors))))
        self.waiting = dispatch
        self._thread.pause()
        self._resumed_at = internals.next_sequence_number()

    def inline(self, function: Callable[[], Any]) -> Any:
        self._inlined += 1
        try:
            with self.unwatched():
                return function()
        finally:
            self._inlined -= 1

    def unwatched(self) -> AbstractContextManager[None]:
        return unwatched(self._watch)

    def next_seed(self, part: str) -> int:
        """Calls are counted by part, as it depends on the rank which parts' calls travel."""
        self._made[part] += 1
        return mix(self._seed, list(self.tools.spec.parts).index(part), self._made[part])

    def _call(self, part: str, path: str | None, context: Context, arguments: Arguments) -> Any:
        return Call(self, part, path, context, arguments).run()

    def _run(self, function: Callable[[], Any], inference: bool, grad: bool, modes: list, watchers: list) -> None:
        with ExitStack() as stack:
            for mode in modes:  # such as a default device
                internals.push_function_mode(mode)
                stack.callback(internals.pop_function_mode)
            for mode in watchers:  # such as a counter of FLOPs or of memory
                internals.push_dispatch_mode(mode)
                stack.callback(internals.pop_dispatch_mode, internals.mode_key.get(mode))
            for context in (torch.inference_mode(inference), torch.set_grad_enabled(grad), handled_by(self)):
                stack.enter_context(context)
            stack.enter_context(host_values.reading())
            with self.counter or nullcontext(), self._watch or nullcontext():
                output = function()
            self._chain, self._packing = None, {}
            while self.deferred:  # what the step has returned or stored must not lack its values
                resolve(self.deferred.pop()())
            self.output = map_tensors(resolve, output)
            if self._watch is not None:
                self._conclude(self._watch)

    def _conclude(self, watch: LossWatch) -> None:
        if watch.heads is not None and watch.heads.read:
            self.tools.shortcuts.defers_logits = False  # or they would be computed twice
        elif watch.heads is not None and self.counter is not None:
            self.counter.flops += watch.heads.skipped_flops  # a model's FLOPs count its head at every position
        loss = self.output.get("loss") if isinstance(self.output, Mapping) else self.output
        if self.output is None and torch.distributed.get_world_size() == 1:  # Lightning lets one device skip a batch
            self.weight, self._watch = 0.0, None
            return
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            cause = f"training_step must return a scalar loss, or a dictionary with one under 'loss', not {loss!r:.80}."
            raise OptimusError(f"{cause} To skip a batch, give it no target, or a loss_weight= of 0.")
        if not callable(self._option):
            rows = next((len(call.sizes) for call in self.calls if call.part == LLM and call.divides), None)
            self.weight = watch.weight(loss, self.batch, rows or len(self.guess.lengths), self._option)
        for node in whole_graph([loss]):
            if (added := adds_term(node)) and self._option is None:  # the loss only looks like a mean
                self.weight = None
            self.held |= added or injects_gradient(node)
            self._shares_graph |= internals.sequence_number(node)() < self._resumed_at
            self._shares_graph |= isinstance(getattr(node, "variable", None), Deferred)
        self._loss, self._watch = loss, None
        self.output = {**self.output, "loss": loss.detach()} if isinstance(self.output, Mapping) else loss.detach()

    @contextmanager
    def _own_globals(self) -> Iterator[None]:
        """Modes and the default dtype belong to no thread, but another step may have changed them since."""
        modes, dtype = self.tools.modes, torch.get_default_dtype()
        modes.set(self.mode)
        for state in self.tools.states.values():
            state.touched = True
        torch.set_default_dtype(self._dtype)
        try:
            yield
        finally:
            self.mode, self._dtype = modes.read(), torch.get_default_dtype()
            torch.set_default_dtype(dtype)


class _Backward(Handler):
    """The backward of a step's own code. Collectives are safe in it only if all ranks run it together."""

    def __init__(self, tools: Tools, in_lockstep: bool) -> None:
        self._tools, self._in_lockstep = tools, in_lockstep

    def entry(self, path: str, real: Function, arguments: Arguments) -> Any:
        return self.layer(self._tools.spec.entries[path].part, 0, real, arguments)

    def layer(self, part: str, index: int, real: Function, arguments: Arguments) -> Any:
        if part not in self._tools.local:
            raise OptimusError(
                f"One checkpoint() call holds both {title(part)} and other code, so its backward would read the "
                "weights of another stage. Checkpoint each layer or part by itself, or use Plan(pp=1)."
            )
        return arguments.to(real)

    def collective(self, name: str) -> None:
        if not self._in_lockstep:
            raise collective_refusal(name, "in the backward of the step")


def _checkpointed() -> bool:
    return torch.is_grad_enabled() and internals.saved_tensors_hooks(True) is not None
