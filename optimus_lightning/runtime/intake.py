"""Readies the microbatches that this rank has loaded for the other ranks of its pod."""

from collections.abc import Callable, Sequence
from functools import partial

import torch.distributed as dist
from torch import Tensor

from optimus_lightning.model.batches import count_tokens, fields_of
from optimus_lightning.model.catching import Catcher
from optimus_lightning.model.items import Call, Fields
from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.model.seeding import mix
from optimus_lightning.plan.mix import Size
from optimus_lightning.plan.workload import Microbatch, Piece
from optimus_lightning.runtime.first_batch import FirstBatch
from optimus_lightning.runtime.tools import Step, Tools
from optimus_lightning.runtime.window import Loaded, Shared, Skeleton

Prepared = tuple[Shared, list[Packed]]  # what the other stages need, and the encoder call for each piece


class Rows(tuple[Size, ...]):
    """Stands for a microbatch that is not loaded yet."""


class Intake:
    """``pieces`` says into how many to divide an encoder's call, from the LLM's tokens and the call's."""

    def __init__(self, tools: Tools, owner: int, pieces: Callable[[str, int, float], int]) -> None:
        self._tools, self._owner, self._pieces = tools, owner, pieces
        self._anatomy = anatomy = tools.stand_ins.anatomy
        self._encoders = {name: one for name, one in anatomy.encoders.items() if name not in anatomy.following}
        self._catcher, self._first_batch = Catcher(tools.stand_ins, tools.probe), FirstBatch(tools)

    def prepare(self, window: Sequence[Loaded], step: Step, seed: int) -> list[Prepared]:
        self._catcher.refresh()
        self._first_batch.check(window, step)
        return [self._prepare(mb, step, mix(seed, dist.get_rank(), index)) for index, mb in enumerate(window)]

    def guess(self, loaded: Loaded) -> Microbatch:
        """A microbatch's size from its keys alone, or from its ``Rows``, without running the step."""
        fields: Fields = {}
        if isinstance(rows := loaded.data, Rows):
            tokens, names = sum(row.tokens for row in rows), self._encoders
            calls = {n: (sum(r.items.get(n, 0) for r in rows), sum(r.encoder_tokens(n) for r in rows)) for n in names}
        else:
            fields, tokens = fields_of(loaded.data), count_tokens(loaded.data, loaded.samples)
            expected = [name for name, encoder in self._encoders.items() if encoder.items.expected(fields)]
            calls = {name: self._inputs(name, fields, tokens) for name in expected}
        pieces = []
        for name, (items, size) in calls.items():
            count = min(items, max(1, self._pieces(name, tokens, size)))
            pieces += [Piece(name, items * i // count, items * (i + 1) // count, size / count) for i in range(count)]
        return Microbatch(self._owner, tokens, tuple(pieces), self._generated(fields, tokens))

    def _prepare(self, loaded: Loaded, step: Step, seed: int) -> Prepared:
        fields, seeder = dict(fields_of(loaded.data)), self._tools.seeder
        withheld = [key for encoder in self._encoders.values() for key in encoder.items.withheld(fields)]
        skeleton, tokens = Skeleton.of(loaded.data, withheld), count_tokens(loaded.data, loaded.samples)

        def replay() -> None:
            seeder.seed_all(seed)
            with step.precision(), self._tools.stand_ins.without_collectives():
                step.loss(pack(loaded.data).unpack(), loaded.arguments, None)

        pieces: list[tuple[Piece, Call]] = []
        for name, call in self._catcher.catch(replay, fields, lambda n: seeder.seed_torch(mix(seed, n, 2))).items():
            pieces += self._catcher.divide(name, call, fields, partial(self._pieces, name, tokens))
        size = Microbatch(self._owner, tokens, tuple(piece for piece, _ in pieces), self._generated(fields, tokens))
        shared = Shared(size, skeleton, loaded.arguments, loaded.samples, loaded.weight, seed, self._catcher.autocasts)
        return shared, [pack(call) for _, call in pieces]

    def _generated(self, fields: Fields, tokens: int) -> tuple[Piece, ...]:
        """A generator's loss is a mean over its items, so its call is never divided."""
        return tuple(Piece(name, 0, 1, self._inputs(name, fields, tokens)[1]) for name in self._anatomy.following)

    def _inputs(self, name: str, fields: Fields, otherwise: int) -> tuple[int, float]:
        """The items and tokens of the largest of a module's ``inputs``, if it names any."""
        encoder = self._anatomy.encoders[name]
        tensors = [value for value in map(fields.get, encoder.items.inputs) if isinstance(value, Tensor) and value.ndim]
        if (largest := max(tensors, key=Tensor.numel, default=None)) is None:
            return 1, otherwise * encoder.items.expected(fields)
        return len(largest), largest.numel() / encoder.elements_per_token
