"""Training with torch's own DDP, for a module to which no shortcut applies."""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from functools import partial, reduce, wraps
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from optimus_lightning import internals
from optimus_lightning.distributed.consensus import combine
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.finding import has_layers
from optimus_lightning.model.patching import Patch, patched
from optimus_lightning.model.pretrained import is_pretrained
from optimus_lightning.model.sizes import Guess
from optimus_lightning.model.spec import ModelSpec, entry_of
from optimus_lightning.model.state import LIBRARIES, package_of
from optimus_lightning.model.trees import Arguments, Function
from optimus_lightning.runtime.loss import LossWatch, LossWeight, LossWeights, Tally, given_weight
from optimus_lightning.runtime.routing import NOT_REENTRANT, Handler, handled_by, unwatched
from optimus_lightning.strategy import hooks
from optimus_lightning.strategy.packages import ExceptionSavers
from optimus_lightning.strategy.signals import Signals

_COLLECTIVES = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter")


def why_plain(trainer: Any, has_layout: bool) -> tuple[str, str] | None:
    """Why the model's calls cannot travel, and what would have to change for that."""
    module = trainer.lightning_module
    modules = list(module.modules())
    if internals.compiler_context(module) is not None:
        return "the module is compiled as a whole", "Compile each of its layers instead."
    if str(trainer.precision).startswith("transformer-engine"):  # its layers reduce their scales over all ranks
        return "the Trainer's precision is fp8", "Use precision='bf16-mixed'."
    try:
        has_layout or ModelSpec(module)
    except OptimusError as error:
        cause, _, fix = str(error).partition(". ")
        return cause[0].lower() + cause[1:], fix
    if trainer.state.fn != "fit":
        return None
    if not module.automatic_optimization:
        return "the module uses manual optimization", "Set automatic_optimization = True and return the loss."
    if hooks.is_users(module.backward):
        return "the module overrides backward", "Remove that method: the schedule runs the backward passes."
    if is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True):
        return "training_step takes dataloader_iter", "Take (batch, batch_idx) instead."
    if internals.layer_sync(trainer.strategy) is not None:
        return "the Trainer has sync_batchnorm=True", "Leave it off, so that batch norm sees each rank's batch."
    if any(isinstance(m, nn.Embedding | nn.EmbeddingBag) and m.sparse and m.weight.requires_grad for m in modules):
        return "an embedding has a sparse gradient", "Build it with sparse=False."
    for callback in trainer.callbacks:
        if saves_on_exception(callback):
            fix = "A checkpoint needs every rank, so remove it or set save_on_exception=False. SIGTERM saves by itself."
            return f"{type(callback).__name__} saves on an exception", fix
    return None


def saves_on_exception(callback: Any) -> bool:
    return getattr(callback, "save_on_exception", False) or isinstance(callback, ExceptionSavers)


def why_calls_should_stay(module: Any) -> str | None:
    """What the step's code may do, and a travelling call would refuse. Under a pipeline, that shows if it happens."""
    modules = [one for one in module.modules() if one is not module]
    if _runs_backward(module):
        return "the step runs a backward itself"
    if any("past_key_values" in names for names in hooks.names_used([module.training_step])):
        return "the step reads a key-value cache"
    named = (name for names in hooks.names_used(hooks.forwards(modules)) for name in names)
    if any(name.startswith(_COLLECTIVES) for name in named) or any(isinstance(m, nn.SyncBatchNorm) for m in modules):
        return "a module's forward makes a collective"
    if any(_is_compiled(one) and has_layers(one) for one in modules) or _is_compiled_function(module.training_step):
        return "several layers are compiled together"
    return None


def has_own_backward(module: Any) -> bool:
    """Its batches then count alike, as under DDP."""
    return not module.automatic_optimization or hooks.is_users(module.backward) or _runs_backward(module)


def _runs_backward(module: Any) -> bool:
    used = hooks.names_used([module.training_step, *hooks.forwards(module.modules())])
    return any("backward" in names or {"autograd", "grad"} <= names for names in used)


class PlainTraining:
    """Training under DDP's wrapper. Each batch gets its ``loss_weight`` as in the engine."""

    def __init__(self, module: Any, option: LossWeight, group: ProcessGroup, signals: Signals) -> None:
        self._module, self._option, self._group, self._signals = module, option, group, signals
        self._weighted = not has_own_backward(module)
        self._weights = LossWeights(lambda line: rank_zero_info(f"Optimus: {line}"))
        self._weight: float | None = None
        self._seed = self._factor = 1.0
        self._compiled = _is_compiled_function(module.training_step)

    def step(self, run: Function, args: tuple[Any, ...], last: bool) -> Any:
        """``run`` calls the step through DDP's wrapper."""
        module, weights, self._weight = self._module, self._weights, None
        step = module.training_step
        own = [(module, "training_step", wraps(step)(partial(self._watched, step)))] if self._weighted else []
        with patched([NOT_REENTRANT, *own]), handled_by(Handler()):
            output = run(*args)
        weights.add(self._weight)
        tally, signal = self._exchange()
        if weights.typical is None or tally.weighted + tally.others == self._group.size():
            weights.learn(tally)
        self._seed, self._factor = weights.seed(self._weight), 1.0
        if last and signal:
            self._signals.stop(signal)
        if last:
            total, weights.own = self._exchange()[0], Tally()
            if self._weighted and total.shares:
                self._factor = module.trainer.accumulate_grad_batches * self._group.size() / total.shares
        return output

    def before_backward(self, loss: Tensor) -> None:
        """Only with a window's last batch is its total weight known."""
        if abs(self._factor - 1.0) > 1e-12:
            for _, parameter in self._module.named_parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(self._factor)
        if (seed := self._seed * self._factor) != 1.0 and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * seed)

    def _exchange(self) -> tuple[Tally, int]:
        def merge(values: list[tuple[Tally, int]]) -> tuple[Tally, int]:
            return reduce(Tally.plus, (tally for tally, _ in values)), max(signal for _, signal in values)

        return combine((self._weights.own, self._signals.pending()), merge, self._group)

    def _watched(self, step: Function, *args: Any, **kwargs: Any) -> Any:
        watch, option = LossWatch(), self._option
        self._weight = given_weight(option, args[0])
        with patched(self._models(watch)), nullcontext() if self._compiled else watch:
            output = step(*args, **kwargs)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and not callable(option):
            rows = len(Guess.of(args[0]).lengths) if option == "samples" else 0
            self._weight = watch.weight(loss, args[0], rows, option)
        if self._weight != 0 or not isinstance(loss, Tensor):
            return output
        # It adds nothing even if it is NaN, but DDP needs a backward on every rank.
        trained = (parameter for _, parameter in self._module.named_parameters() if parameter.requires_grad)
        loss = loss.detach() + 0 * min(trained, key=torch.Tensor.numel).flatten()[0]
        return {**output, "loss": loss} if isinstance(output, Mapping) else loss

    def _models(self, watch: LossWatch) -> Iterator[Patch]:
        """The outermost compiled modules, which run unwatched, and the Hugging Face models, whose mean is known."""

        def watched(real: Function, compiled: bool, has_loss: bool) -> Function:
            def hidden(*args: Any, **kwargs: Any) -> Any:
                with unwatched(watch):
                    return real(*args, **kwargs)

            @wraps(real, updated=())
            def forward(*args: Any, **kwargs: Any) -> Any:
                function = hidden if compiled else real
                return watch.run_model(function, Arguments(args, kwargs)) if has_loss else function(*args, **kwargs)

            return forward

        todo = [] if self._compiled else list(self._module.children())
        while todo:
            compiled = _is_compiled(module := todo.pop())
            has_loss = any(map(_has_own_loss, module.modules() if compiled else [module]))
            todo += [] if compiled else module.children()
            if compiled or has_loss:
                yield *(entry := entry_of(module)), watched(getattr(*entry), compiled, has_loss)


def _is_compiled(module: nn.Module) -> bool:
    return internals.compiled_call(module) is not None or _is_compiled_function(module.forward)


def _is_compiled_function(function: Any) -> bool:
    return hasattr(function, internals.uncompiled_function.name)


def _has_own_loss(module: nn.Module) -> bool:
    own = package_of(module.forward) in LIBRARIES and internals.loss_function.name not in vars(module)
    return is_pretrained(module) and hasattr(module, "generate") and own
