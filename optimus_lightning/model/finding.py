"""Finds a model's decoder and encoders from its structure.

A wrong guess costs speed and memory but never exactness: whatever is not a part runs in the step, and the division of
each part's calls is checked.
"""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from torch import nn

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.layer_plans import HEADS, has_plan
from optimus_lightning.model.layout import Encoder, Layout
from optimus_lightning.model.parts import part_of
from optimus_lightning.model.pretrained import is_pretrained

_FEATURES = re.compile(r"get_\w+_features")  # how Hugging Face models name the methods that run a tower
_AUDIO = re.compile("audio|speech|whisper|wav|sound", re.IGNORECASE)
_COLUMNS = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1", "linear_fc1"), 1) | {"qkv": 3}
_ROWS = ("o_proj", "out_proj", "proj", "down_proj", "fc2", "linear_fc2")


@dataclass(frozen=True, kw_only=True)
class FoundEncoder(Encoder):
    """An encoder that a step may enter in several ways. ``module`` is its tower.

    Attributes:
        entries: The paths of the methods that run it, and of any further towers that those run.
        helpers: The paths of the other modules that the methods run, such as a projector. Every rank holds them.
    """

    entries: tuple[str, ...] = ()
    helpers: tuple[str, ...] = ()


def find_layout(root: nn.Module, given: Layout | None) -> Layout:
    """The whole layout. One that names its layers is taken as it is."""
    if given is not None and given.layers is not None:
        return given
    stacks = dict(_stacks(root, ""))
    if not stacks:
        raise OptimusError(
            f"There is no ModuleList of layers in {type(root).__name__}. Describe the model with "
            "OptimusStrategy(layout=Layout(layers='path.to.layers', "
            "encoders={'vision': Encoder(module='path.to.encoder')}))."
        )
    decoders = [path for path in stacks if _takes_tokens(root.get_submodule(_parent(path)))]
    # Beside the language model, the model around it may have a list of projectors.
    decoders = [p for p in decoders if not any(_within(_parent(other), _parent(p)) for other in decoders)]
    decoder = max(decoders or stacks, key=lambda path: _likelihood(root, path))
    others = [path for path in decoders if path != decoder]
    towers: dict[str, str] = {}
    for path in sorted(stacks, key=lambda path: (-len(internals.modules(stacks[path])), -_size(stacks[path]))):
        tower = _branch(root, path, decoder)
        # A teacher or an average of the weights is a whole model, and stays with the step.
        if tower != path and not any(_within(other, tower) for other in others):
            towers.setdefault(tower, path)
    config = getattr(root.get_submodule(_parent(decoder)), "config", None)
    by_names = {} if has_plan(config) or (given and given.column) else projections(stacks[decoder])
    return replace(given or Layout(), layers=decoder, encoders=_encoders(root, towers), **by_names)


def has_layers(module: nn.Module) -> bool:
    return next(_stacks(module, ""), None) is not None


def _stacks(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost lists of blocks."""
    for name, child in module.named_children():
        blocks = list(child.children()) if isinstance(child, nn.ModuleList | nn.Sequential) else []
        alike = isinstance(child, nn.ModuleList) or (len(blocks) > 1 and len(set(map(type, blocks))) == 1)
        if blocks and alike and all(_is_block(block) for block in blocks):
            yield f"{path}{name}", child
        else:
            yield from _stacks(child, f"{path}{name}.")


def _is_block(module: nn.Module) -> bool:
    has_children = bool(internals.modules(module))
    return has_children and not is_pretrained(module) and any(p.ndim > 1 for p in module.parameters())


def _takes_tokens(module: nn.Module) -> bool:
    return {"input_ids", "inputs_embeds"} <= inspect.signature(type(module).forward).parameters.keys()


def _likelihood(root: nn.Module, path: str) -> tuple[bool, bool, int]:
    """A decoder lies beside an embedding, belongs to a model that trains, and is large."""
    owner, model = root.get_submodule(_parent(path)), root.get_submodule(path.partition(".")[0])
    embeds = _takes_tokens(owner) or any(isinstance(child, nn.Embedding) for child in owner.children())
    return embeds, any(p.requires_grad for p in model.parameters()), _size(root.get_submodule(path))


def _branch(root: nn.Module, path: str, decoder: str) -> str:
    """The outermost module with a forward of its own that holds ``path`` but not the decoder."""
    names = path.split(".")
    for depth in range(1, len(names)):
        outer = ".".join(names[:depth])
        if not _within(decoder, outer) and type(root.get_submodule(outer)).forward is not nn.Module.forward:
            return outer
    return path


def _encoders(root: nn.Module, towers: dict[str, str]) -> dict[str, Encoder]:
    """``towers`` maps each tower to its layers, the deepest first. Towers that one method runs are one encoder."""
    encoders: dict[str, Encoder] = {}
    taken: set[str] = set()
    for tower, layers in towers.items():
        if tower in taken:
            continue
        owner, prefix = root.get_submodule(_parent(tower)), tower[: tower.rfind(".") + 1]
        runs = {prefix + name: _modules_run(owner, name) for name in dir(type(owner)) if _FEATURES.fullmatch(name)}
        methods = [path for path, used in runs.items() if tower[len(prefix) :] in used and path not in taken]
        used = [prefix + name for name in internals.modules(owner) if any(name in runs[method] for method in methods)]
        further = [path for path in used if path in towers and path != tower and path not in taken]
        helpers = [path for path in used if path not in towers and not _holds_embedding(root.get_submodule(path))]
        taken |= {tower, *methods, *further}
        name = "audio" if _AUDIO.search(f"{tower} {type(root.get_submodule(tower)).__name__}") else "vision"
        found = FoundEncoder(module=tower, layers=layers, entries=(*methods, *further), helpers=tuple(helpers))
        key = tower.replace(".", "_") if name in encoders else name
        encoders[key] = replace(found, **projections(root.get_submodule(layers)))
    return encoders


def _modules_run(owner: nn.Module, method: str) -> set[str]:
    """The attributes that a method names, itself or through the owner's other methods."""
    names, todo = set[str](), [method]
    while todo:
        code = getattr(inspect.unwrap(inspect.getattr_static(type(owner), todo.pop(), str)), "__code__", None)
        new = set(code.co_names if code else ()) - names
        names, todo = names | new, todo + list(new)
    return names


def _holds_embedding(module: nn.Module) -> bool:
    return any(_takes_tokens(inner) for inner in module.modules())


def _size(module: nn.Module) -> int:
    return sum(prod(part_of(parameter).shape) for parameter in module.parameters())


def _parent(path: str) -> str:
    return path.rpartition(".")[0]


def _within(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.")


def projections(layers: Any) -> dict[str, Any]:
    """``column``, ``row`` and ``heads`` for a layout. None of them, if the layers hold a matrix of another kind."""
    found = [_in_layer(layer) for layer in layers]
    return found[0] if all(entry == found[0] for entry in found) else {}


def _in_layer(layer: nn.Module) -> dict[str, Any]:
    names = {path: path.rpartition(".")[2] for path, _ in layer.named_modules() if path.count(".") < 2}
    column = {path: _COLUMNS[name] for path, name in names.items() if name in _COLUMNS}
    row = [path for path, name in names.items() if name in _ROWS]
    covered = tuple(f"{path}." for path in (*column, *row))
    if not row or any(p.ndim > 1 and not path.startswith(covered) for path, p in layer.named_parameters()):
        return {}
    heads = [f"{path}.{name}" for path, child in layer.named_children() for name in HEADS if name in vars(child)]
    return {"column": column, "row": row, "heads": heads} if column else {}
