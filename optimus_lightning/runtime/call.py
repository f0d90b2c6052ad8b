"""A step's call of a part. It takes every shortcut that has not failed, and is repeated more plainly if one does."""

from copy import copy
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from optimus_lightning.errors import OptimusError
from optimus_lightning.model.dividing import Division, divisions
from optimus_lightning.model.joining import JoinError, Omitted, Recipe, Unavailable
from optimus_lightning.model.modes import Context
from optimus_lightning.model.state import Changes, apply_changes, is_cache
from optimus_lightning.model.trees import Arguments, Packed, leaves, map_leaves, map_tensors, pack, tensors_in
from optimus_lightning.runtime.chain import run_links
from optimus_lightning.runtime.deferred import Deferred, Trimmed, resolve
from optimus_lightning.runtime.dispatch import Dispatch
from optimus_lightning.runtime.messages import Job, Retry, StageOutput
from optimus_lightning.runtime.routing import Handler
from optimus_lightning.runtime.shortcuts import title
from optimus_lightning.runtime.stage import PICKLING_ERRORS, argument_containers
from optimus_lightning.runtime.tools import Tools
from optimus_lightning.schedule.placement import FIRST, LAST, LLM

if TYPE_CHECKING:
    from optimus_lightning.runtime.step import Step

# Relative errors that rounding stays under when only the batch's shape changes. CUDA's convolutions use TF32.
_TOLERANCE, _TF32_TOLERANCE, _HALF_TOLERANCE = 1e-4, 2e-3, 5e-2
_SPENT = "_optimus_spent"


def why_whole(tools: Tools, part: str, given: Changes) -> str | None:
    """Why a part's calls run once, whole, and with their step if they can."""
    if part in tools.shortcuts.injecting:
        return "its backward adds a gradient of its own"
    if next(tensors_in(given), None) is not None:
        return "the step stores tensors on it"
    return "it changes its own state" if part in tools.shortcuts.stateful else tools.states[part].why_whole()


def say_whole(tools: Tools, part: str, reason: str) -> None:
    where = "stay with their step" if part in tools.local else "run whole"
    tools.shortcuts.say(f"Calls of {title(part)} {where}, as {reason}.")


class Call:
    """One call of a part. ``entry`` is the path that the step called, or None for a chain of layers."""

    def __init__(self, step: "Step", part: str, entry: str | None, context: Context, arguments: Arguments) -> None:
        self._step, self._tools, self._part, self._seed = step, step.tools, part, step.next_seed(part)
        self._shortcuts, self._state = step.tools.shortcuts, step.tools.states[part]
        self._numerics, self._mode, self._given = context
        self._arguments = arguments = map_tensors(resolve, arguments)
        self._entry = entry or tuple(layer for link in arguments.args[1:] for layer in link.layers)
        self._wanted = frozenset(() if entry else (link.layers[-1] for link in arguments.args[1:-1] if link.wanted))
        flags = ((key, v if isinstance(v, bool | None) else type(v)) for key, v in arguments.kwargs.items())
        self._key = (self._entry, *flags)
        self._trims = self._first = True
        self._repeated: list[Any] | None = None

    def run(self) -> Any:
        with self._step.unwatched():
            while True:
                try:
                    packed = pack((self._arguments, self._given))
                except PICKLING_ERRORS as error:
                    return self._stay(f"its arguments cannot be pickled ({error})", must=True)
                reason = why_whole(self._tools, self._part, self._given)
                if reason is not None and self._part in self._tools.local:
                    return self._stay(reason)
                if reason is not None:
                    say_whole(self._tools, self._part, reason)
                self._step.await_call(dispatch := self._dispatch(packed, plain=reason is not None), packed)
                with torch.set_grad_enabled(self._numerics.grad):
                    outputs = dispatch.receive()
                    if any(output.retry == Retry("unpicklable") for output in outputs):
                        dispatch.abandoned = True
                        return self._stay("its result cannot be pickled", must=True)
                    try:
                        if self._accepts(dispatch, outputs):
                            return self._result(dispatch, outputs)
                    except JoinError:
                        self._reject(dispatch)
                dispatch.abandoned = True

    def _stay(self, reason: str, must: bool = False) -> Any:
        tools = self._tools
        if must and self._part not in tools.local:
            cause = f"A call of {title(self._part)} has to travel to other ranks, but {reason}."
            raise OptimusError(f"{cause} Pass and return tensors and plain containers, or use Plan(pp=1).")
        say_whole(tools, self._part, reason)
        with tools.modes.applied(self._mode), self._numerics.applied(tools.device):
            if isinstance(self._entry, str):
                return self._step.inline(partial(self._arguments.to, tools.router.real[self._entry]))
            return self._step.inline(partial(run_links, Handler(), tools.router, self._part, 0, *self._arguments.args))

    def _dispatch(self, packed: Packed, plain: bool) -> Dispatch:
        shortcuts, numerics, mode = self._shortcuts, self._numerics, self._mode
        if any(map(_is_spent, self._arguments.kwargs.values())):
            raise OptimusError(
                "The step passes on a key-value cache that earlier calls filled on other ranks. Use the cache, and "
                "generate(), in validation_step, test_step or predict_step, with evaluation='gathered'."
            )
        base = self._key, numerics.autocast, self._state.fingerprint()
        *candidates, division = self._divisions()
        if not plain:
            division = next((one for one in candidates if (base, one.kind) not in shortcuts.failed), division)
        carry = None if plain else shortcuts.carry.get(self._key, frozenset()) | self._wanted
        tower, hooks = plain or self._entry in shortcuts.towers, frozenset(self._state.hooks())
        job = Job(self._part, self._entry, packed, numerics, mode, self._seed, 0.0, 0, hooks, carry, tower, plain)
        return Dispatch(job, division, self._given, (base, division.kind), shortcuts)

    def _divisions(self) -> list[Division]:
        spec, part = self._tools.spec, self._part
        by_rows = part in (LLM, FIRST, LAST) or not isinstance(self._entry, str)
        trim = self._trims and self._shortcuts.trims and part == LLM and self._numerics.grad
        found = divisions(self._arguments, None if by_rows else spec.parts[part].elements_per_token, trim)
        if (padding := found[0].trim) is not None:
            *_, (last, _) = self._shortcuts.microbatches(padding.lengths, None)
            found = found[padding.lengths[last] == padding.columns :]  # no microbatch would be any shorter
        # A generator returns a loss, which is no concatenation of anything.
        return found[-1:] if part in (FIRST, LAST, *spec.generators) else found

    def _accepts(self, dispatch: Dispatch, outputs: list[StageOutput]) -> bool:
        """Take in what the stages have found. False if the call has to be made again."""
        shortcuts, part, everything = self._shortcuts, self._part, [*outputs, *outputs[0].checks]
        retries = [output.retry for output in everything if output.retry is not None]
        causes, stateful = {retry.cause for retry in retries}, any(output.stateful for output in outputs)
        if "layers" in causes:
            self._carry(frozenset().union(*(retry.layers for retry in retries)))
            return False
        if "state" in causes or (stateful and not dispatch.is_whole):
            shortcuts.stateful.add(part)
            return False
        if causes:
            raise JoinError
        if any(output.injects for output in outputs):
            self._step.held = True
            shortcuts.injecting.add(part)
            return dispatch.is_whole
        if not stateful:
            shortcuts.stateful.discard(part)
        return True

    def _carry(self, layers: frozenset[int]) -> None:
        known = self._shortcuts.carry.get(self._key, frozenset())
        self._shortcuts.carry[self._key] = known | layers

    def _reject(self, dispatch: Dispatch) -> None:
        self._shortcuts.failed.add(dispatch.kind)
        if dispatch.trim is not None:
            self._shortcuts.say("Padding is not trimmed, as the decoder's result would change.")
        else:
            what = "rows" if self._part == LLM else dispatch.units
            self._shortcuts.say(f"Calls of {title(self._part)} are not divided by {what}, as the result would change.")

    def _result(self, dispatch: Dispatch, outputs: list[StageOutput]) -> Any:
        results = [output.result.unpack() for output in outputs if output.result is not None]
        recipe = dispatch.verdict.recipe if dispatch.verdict else None
        if dispatch.verdict is None:
            if not dispatch.is_whole:
                whole, *parts = (check.result.unpack() for check in outputs[0].checks if check.result is not None)
                recipe = Recipe.learn(whole, parts, dispatch.trim, dispatch.pieces, self._tolerance())
            self._shortcuts.approve(dispatch.checked, recipe, dispatch.lengths)
        result, missing = (results[0], {}) if recipe is None else recipe.join(results, dispatch.trim, dispatch.pieces)
        if self._first and outputs[0].left is not None:
            self._shortcuts.left += 1
            apply_changes(outputs[0].left.unpack(), self._state.containers() | argument_containers(self._arguments))
        caches = {key: value for key, value in self._arguments.kwargs.items() if is_cache(value)}
        self._arguments = self._arguments.replace({key: copy(cache) for key, cache in caches.items()})
        for cache in caches.values():
            vars(cache)[_SPENT] = True
        return self._with_placeholders(result, missing)

    def _with_placeholders(self, result: Any, missing: dict[int, Tensor]) -> Any:
        places, registry, like = count(), self._step.deferred, torch.empty(0, device=self._tools.device)
        lacking = frozenset().union(*(leaf.layers or () for leaf in leaves(result) if isinstance(leaf, Omitted)))

        def stand_in(leaf: Any) -> Any:
            place = next(places)
            if isinstance(leaf, Omitted):
                fetch = partial(self._fetch_omitted, place, leaf.layers and lacking)
                return Deferred.of(fetch, registry, like, leaf.shape, known=frozenset())
            if id(leaf) in missing:
                return Trimmed.around(partial(self._fetch_untrimmed, place), registry, leaf, missing[id(leaf)])
            return leaf

        return map_leaves(stand_in, result)

    def _fetch_omitted(self, place: int, layers: frozenset[int] | None) -> Tensor:
        if layers is None:
            self._shortcuts.towers.add(self._entry)
        self._carry(layers or frozenset())
        return self._repeat()[place]

    def _fetch_untrimmed(self, place: int) -> Tensor:
        self._shortcuts.trims = False
        self._shortcuts.say("Padding is not trimmed, as the step uses more of the decoder's result than a loss does.")
        return self._repeat()[place]

    def _repeat(self) -> list[Any]:
        """The leaves of the result of the same call, made again with what has been learned since."""
        if self._repeated is None:
            again = copy(self)
            again._trims = again._first = False
            self._repeated = list(leaves(again.run()))
        return self._repeated

    def _tolerance(self) -> float:
        modules = self._tools.spec.parts[self._part].scope
        half = any(p.element_size() < 4 for module in modules for _, p in module.named_parameters(recurse=False))
        if half or self._numerics.autocast is not None:
            return _HALF_TOLERANCE
        return _TF32_TOLERANCE if self._tools.device.type == "cuda" else _TOLERANCE


def _is_spent(value: Any) -> bool:
    """Whether it is a key-value cache that a call has filled on other ranks."""
    return isinstance(value, Unavailable) or (is_cache(value) and _SPENT in vars(value))
