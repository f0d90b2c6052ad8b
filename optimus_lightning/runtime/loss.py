"""The weight of a batch's loss in the window's mean, from watching how the step computes that loss."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.trees import Arguments, Function, children, function_name
from optimus_lightning.runtime.logits import Heads

LossWeight = str | Callable[[Any], float | Tensor] | None
IGNORED_LABEL = -100

_CASTS = frozenset({"to", "float", "double", "clone", "contiguous", "type_as", "cpu", "cuda"})
_VIEWS = frozenset({"view", "reshape", "flatten", "squeeze", "unsqueeze", "view_as", "transpose"})
_SELECTIONS = ("__getitem__", "masked_select")
_PRODUCTS, _QUOTIENTS = ("mul", "__mul__", "__rmul__"), ("div", "__truediv__", "true_divide")


class _Term(NamedTuple):
    """A cross-entropy that is still by target, or that has been summed or averaged. ``used`` weights the targets."""

    tensor: Tensor
    version: int
    reduction: str
    used: Tensor
    divisor: Tensor | None = None


class LossWatch(TorchFunctionMode):
    """Follows each cross-entropy through the operations that can make a mean over its targets of it.

    It goes by operations and not by values. A scaled loss or a mean over samples equals that mean on some batches,
    which would then be weighted unlike the others.
    """

    def __init__(self, heads: Heads | None = None) -> None:
        super().__init__()
        self.heads = heads
        self._terms: dict[int, _Term] = {}
        self._selections: dict[int, Tensor] = {}  # what a mask has picked from integers, which may be targets

    def weight(self, loss: Tensor, batch: Any, rows: int, option: LossWeight) -> float | None:
        """None for a loss that counts as it does under DDP. A function in ``option`` is the caller's to apply."""
        if option == "samples":
            return rows
        if option == "tokens":
            return self._targets(batch)
        if (term := self._term(loss)) is None or term.reduction != "mean":
            return None
        targets = float(term.used.sum())
        divisor = targets if term.divisor is None else float(term.divisor)
        return targets if not targets or math.isclose(divisor, targets, rel_tol=1e-4) else None

    def run_model(self, forward: Function, arguments: Arguments) -> Any:
        """Call a Hugging Face model. Its own mean counts as such with a router's term in it, or from a fused kernel."""
        known, options = len(self._terms), arguments.kwargs
        output = arguments.to(forward)
        loss, labels = (children(output) or {}).get("loss"), options.get("labels")
        if not isinstance(loss, Tensor) or self._term(loss) is not None or torch.compiler.is_compiling():
            return output
        terms = list(self._terms.values())[known:]
        if means := [term for term in terms if term.reduction == "mean"]:
            self._note(loss, *means[0][2:])
        elif not terms and isinstance(labels, Tensor) and options.get("num_items_in_batch") is None:
            targets = labels[..., 1:] if options.get("shift_labels") is None else options["shift_labels"]
            self._note(loss, "mean", targets != IGNORED_LABEL)
        return output

    def _targets(self, batch: Any) -> float:
        if self._terms:
            terms = list(self._terms.values())
            return float(next((term for term in terms if term.reduction == "mean"), terms[0]).used.sum())
        if not isinstance(labels := (children(batch) or {}).get("labels"), Tensor):
            raise OptimusError(
                "loss_weight='tokens' finds no cross-entropy in the step, and no labels in the batch. Leave it out, or "
                "pass a function that returns how many terms a batch's loss averages."
            )
        return float((labels != IGNORED_LABEL).sum())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, heads = kwargs or {}, None if torch.compiler.is_compiling() else self.heads
        if heads is not None and (logits := heads.intercept(func, args, kwargs)) is not None:
            return logits
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or type(result) is not Tensor:
            return result
        if func is F.cross_entropy or func is F.nll_loss:
            selected = kwargs["reduction"] == "none" and id(args[1]) in self._selections
            self._note(result, "selected" if selected else kwargs["reduction"], _used(args[1], kwargs))
        elif result.dtype == torch.long and function_name(func) in _SELECTIONS and _is_mask(args[-1]):
            self._selections[id(result)] = result
        elif self._terms and args and not kwargs.get("dim"):
            self._follow(function_name(func), func, args, kwargs, result)
        return result

    def _follow(self, name: str, func: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        if name in _PRODUCTS and len(args) == 2 and self._term(args[0]) is None:
            args = args[::-1]
        if (term := self._term(args[0])) is None:
            return
        other, by_target = args[1] if len(args) > 1 else None, term.reduction in ("none", "selected")
        if name in _CASTS or (not by_target and (name in _VIEWS or name in ("mean", "sum"))):
            self._note(result, *term[2:])
        elif by_target and name in _VIEWS:
            self._note(result, term.reduction, func(term.used.contiguous(), *args[1:], **kwargs))
        elif by_target and name in _SELECTIONS:
            self._note(result, "selected" if _is_mask(other) else term.reduction, func(term.used, *args[1:]))
        elif by_target and name in _PRODUCTS and isinstance(other, Tensor) and other.ndim and not other.requires_grad:
            self._note(result, "none", term.used * other)
        elif by_target and name == "sum" and not result.ndim:
            self._note(result, "sum", term.used)
        elif term.reduction == "selected" and name == "mean" and not result.ndim:
            self._note(result, "mean", term.used, torch.tensor(term.used.numel(), device="cpu"))
        elif term.reduction == "sum" and name in _QUOTIENTS and isinstance(other, Tensor) and other.numel() == 1:
            self._note(result, "mean", term.used, other.detach())

    def _note(self, tensor: Tensor, reduction: str, used: Tensor, divisor: Tensor | None = None) -> None:
        if not tensor.is_inference():
            self._terms[id(tensor)] = _Term(tensor, internals.version(tensor), reduction, used, divisor)

    def _term(self, value: Any) -> _Term | None:
        term = self._terms.get(id(value))
        return term if term is not None and term.version == internals.version(value) else None


def _is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def _used(target: Tensor, options: dict[str, Any]) -> Tensor:
    if target.is_floating_point():  # probabilities, with the classes along dimension 1
        return torch.ones_like(target.detach().select(min(1, target.ndim - 1), 0), dtype=torch.float32)
    used = target != options["ignore_index"]
    return used if options["weight"] is None else used * options["weight"][target * used].detach()


def check_loss_weight(option: object) -> None:
    if not callable(option) and option not in (None, "tokens", "samples"):
        raise OptimusError(f"loss_weight= takes None, 'tokens', 'samples' or a function of the batch, not {option!r}.")


def given_weight(option: LossWeight, batch: Any) -> float | None:
    """What a function says. It gets the batch before the step can edit that."""
    if not callable(option):
        return None
    if not math.isfinite(weight := float(option(batch))) or weight < 0:
        raise OptimusError(f"loss_weight= returned {weight} for a batch. It must be finite and not negative.")
    return weight


class Tally(NamedTuple):
    """The batches of a window so far."""

    weight: float = 0.0  # the sum over the ``weighted`` batches
    weighted: int = 0
    others: int = 0  # those that count as under DDP
    shares: float = 0.0  # the sum of what the backwards were seeded with

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(self, other, strict=True)))  # type: ignore[arg-type]


class LossWeights:
    """Seeds each backward before the window's total weight is known. The summed gradient is scaled by that later.

    A seed is the batch's weight over a ``typical`` one that all ranks share. So gradients are about as large as under
    DDP while they pass through the model, and a batch without a weight counts as a typical one.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self.typical: float | None = None
        self.own, self._uniform = Tally(), False

    def add(self, weight: float | None) -> None:
        self.own = self.own.plus(Tally(others=1) if weight is None else Tally(weight, weight > 0))

    def seed(self, weight: float | None) -> float:
        share = 1.0 if weight is None or (self._uniform and weight) else weight / (self.typical or 1.0)
        self.own = self.own.plus(Tally(shares=share))
        return share

    def learn(self, total: Tally) -> None:
        """Take in all ranks' tally, at the end of a window or before any of its backwards."""
        if total.weighted:
            self.typical = total.weight / total.weighted
        if total.weighted and total.others and not self._uniform:
            self._uniform = True
            self._say(
                "Batches count alike from now on, as under DDP: the loss is a mean over targets in some and not in "
                "others. Pass loss_weight= to give them weights."
            )
