"""What the user's code could do, as far as that shows before it runs."""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

import lightning.pytorch as pl
from torch import nn

from optimus_lightning.model.state import LIBRARIES, package_of

# Hooks by where they run: around a backward, between it and the update, between two batches, and around a checkpoint.
BACKWARD = frozenset({"on_before_zero_grad", "optimizer_zero_grad", "on_before_backward", "on_after_backward"})
UPDATE = frozenset({"on_before_optimizer_step", "configure_gradient_clipping"})
BATCH = frozenset({"on_train_batch_start", "on_train_batch_end", "optimizer_step", "lr_scheduler_step"})
BATCH |= {"on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"}
SAVING = frozenset({"on_save_checkpoint", "state_dict"})
GRADIENTS = UPDATE | {"on_after_backward", "optimizer_step", "on_train_batch_end"}
_LOADERS = frozenset(f"{stage}_dataloader" for stage in ("train", "val", "test", "predict"))
_ALL = {name for name in (*dir(pl.Callback), *dir(pl.LightningModule)) if name.startswith("on_") and name != "on_gpu"}
_ALL |= BACKWARD | UPDATE | BATCH | SAVING | _LOADERS
_USE_WEIGHTS = ("weight_averaging", "stochastic_weight_avg", "pruning", "finetuning")  # of Lightning's callbacks


def is_users(function: Any) -> bool:
    """Whether it is code of which we do not know that it leaves the weights alone."""
    return package_of(function) not in LIBRARIES or getattr(function, "__module__", "").endswith(_USE_WEIGHTS)


def user_hooks(trainer: Any) -> Iterator[tuple[str, Any]]:
    for owner in filter(None, (trainer.lightning_module, trainer.datamodule, *trainer.callbacks)):
        found = ((name, getattr(owner, name, None)) for name in _ALL)
        yield from ((name, hook) for name, hook in found if callable(hook) and is_users(hook))


def names_used(functions: Iterable[Any], owner: object = None) -> Iterator[set[str]]:
    """The attributes and globals that each function names, and each of the user's that those lead to."""
    todo, seen = [(function, getattr(function, "__self__", owner)) for function in functions], set[CodeType]()
    while todo:
        function, owner = todo.pop()
        function = inspect.unwrap(getattr(function, "__func__", function))
        if inspect.isfunction(function) and package_of(function) not in LIBRARIES and function.__code__ not in seen:
            seen.add(function.__code__)
            yield (names := _names(function.__code__))
            for name in names:
                todo.append((inspect.getattr_static(type(owner), name, None), owner))
                todo.append((function.__globals__.get(name), None))


def forwards(modules: Iterable[nn.Module]) -> list[Any]:
    return list({type(module): module.forward for module in modules}.values())


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
