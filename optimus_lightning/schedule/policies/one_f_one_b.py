"""The fixed orders of 1F1B: plain, interleaved and V-shaped."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from optimus_lightning.schedule.graph import Chain, Graph, Schedule
from optimus_lightning.schedule.placement import LAST
from optimus_lightning.schedule.policies.greedy import when_ready
from optimus_lightning.schedule.policies.merging import with_steps
from optimus_lightning.schedule.policies.ordering import as_given
from optimus_lightning.schedule.policies.sharing import Shares

_Pattern = list[list[tuple[int, int, bool]]]  # each stage's (slot, virtual stage, backward) steps


class Warmup(NamedTuple):
    """1F1B's warm-up: stage ``r`` runs ``(P-1-r) + (V-1)P`` forwards, and as many more as a loss needs for its rows.

    Attributes:
        long: Doubles the first term, as Megatron-LM does when it interleaves. That tolerates slow transfers and uneven
            tasks, but needs encoder features earlier.
        slack: Further microbatches, which keep the stages busy while a result travels to its step and back.
    """

    long: bool = False
    slack: int = 0


def warmups(graph: Graph, long_first: bool = False) -> list[Warmup]:
    """The warm-ups worth trying. Without interleaving, a long one would outgrow 1F1B's memory."""
    rounds = graph.placement.interleave > 1 and not graph.placement.v_shape
    longs = (long_first, not long_first) if rounds else (False,)
    trips = 1 + any(call.module == LAST for batch in graph.batches for call in batch.calls)  # to the step and back
    return [Warmup(long, slack) for slack in ((trips, trips + 1) if graph.pp > 1 else (0,)) for long in longs]


def one_f_one_b(graph: Graph, order: Sequence[int], warmup: Warmup, encoders: bool = False) -> list[list[int]]:
    """Each stage's decoder tasks, with the batches entering in ``order``.

    With ``encoders``, their tasks are in it too: at their virtual stage, or else on the first stage.
    """
    orders: list[list[int]] = []
    for replica in range(graph.placement.balance_replicas):
        rows: list[Chain] = []
        ends: list[int] = []  # for each slot, that of its batch's last row
        encoding: list[tuple[int, int, Chain]] = []
        for batch in order:
            own = [chain for chain in graph.llm[batch] if graph.replica(chain) == replica]
            chains = [chain for chain in graph.encoders[batch] if encoders and _replica(graph, chain) == replica]
            first = len(rows)
            rows += own or [[]] * bool(chains)
            ends += [len(rows) - 1] * (len(rows) - first)
            encoding += [(first, len(rows) - 1, chain) for chain in chains]
        # Features pass through their step on the way to the LLM, so they go ahead of the first row, and after the last.
        slack, end = warmup.slack, len(rows) - 1
        slots = [(max(0, first - slack), min(end, last + slack), chain) for first, last, chain in encoding]
        steps: dict[tuple[int, int, bool], list[int]] = {}
        for forward_slot, backward_slot, chain in slots + [(slot, slot, chain) for slot, chain in enumerate(rows)]:
            for task in chain:
                virtual_stage = graph.tasks[task].virtual_stage or 0
                steps.setdefault((forward_slot, virtual_stage, False), []).append(task)
                steps.setdefault((backward_slot, virtual_stage, True), []).insert(0, graph.twin[task])
        if graph.placement.v_shape:
            waits = max((end - slot for slot, end in enumerate(ends)), default=0)
            pattern = _v_pattern(graph.pp, len(rows), waits + warmup.slack)
        else:
            pattern = _pattern(graph.pp, graph.placement.interleave, tuple(ends), warmup)
        orders += [[task for step in stage for task in steps.get(step, ())] for stage in pattern]
    return orders


def chained(graph: Graph) -> Iterator[Schedule]:
    """The baselines, whose encoders are links of the pipeline: batches run in the order that they came."""
    if not graph.regular:
        yield when_ready(graph, as_given(graph))
        return
    tp_ranks: dict[int, int] = {}
    for chains in graph.encoders if graph.tp_size > 1 else ():
        shares = Shares(graph)  # an encoder with a smaller tp than the LLM's has a copy on several ranks
        for chain in chains:
            shares.give(chain, stage=0)
        tp_ranks |= shares.tp_ranks()
    for warmup in warmups(graph):
        yield with_steps(graph, one_f_one_b(graph, as_given(graph), warmup, encoders=True), tp_ranks)


def _replica(graph: Graph, chain: Chain) -> int:
    """An encoder microbatch that has no stage goes with its batch's first row."""
    return graph.replica(graph.llm[graph.tasks[chain[0]].batch][0] if graph.homes[chain[0]] is None else chain)


def _v_tick(stages: int, virtual_stage: int, backward: bool) -> int:
    """When a microbatch reaches a task of a V, if one enters every 6 ticks.

    Passes that take 4 ticks a stage on the way down and 2 on the way up keep as many activations as 1F1B.
    """
    hops = 2 * stages - 1 - virtual_stage if backward else virtual_stage
    return (6 * stages - 4) * backward + (4 * hops if hops < stages else 2 * (stages + hops) - 3)


@lru_cache(maxsize=32)
def _v_pattern(stages: int, slots: int, delay: int) -> _Pattern:
    """A V's order. The backwards come ``delay`` microbatches late."""
    steps = (product(range(slots), (stage, 2 * stages - 1 - stage), (False, True)) for stage in range(stages))
    return [sorted(own, key=lambda s: 6 * (s[0] + delay * s[2]) + _v_tick(stages, *s[1:])) for own in steps]


@lru_cache(maxsize=32)
def _pattern(stages: int, interleave: int, ends: tuple[int, ...], warmup: Warmup) -> _Pattern:
    """1F1B's order. No slot's backward comes before the last forward of the slot in ``ends``.

    Interleaving moves microbatches in groups of ``stages``. A last, smaller group is padded and the padding dropped:
    removing tasks from a valid order leaves a valid one.
    """
    slots, groups = len(ends), range(0, len(ends), stages)
    visits = [(group + member, round_) for group in groups for round_ in range(interleave) for member in range(stages)]
    starts = {slot: index for index, (slot, round_) in enumerate(visits) if round_ == 0}
    waits, pattern = max((starts[end] - starts[slot] for slot, end in enumerate(ends)), default=0), []
    for stage in range(stages):
        forwards = [(slot, round_ * stages + stage, False) for slot, round_ in visits]
        backwards = [(slot, (interleave - 1 - round_) * stages + stage, True) for slot, round_ in visits]
        ahead = (stages - 1 - stage) * (1 + warmup.long) + (interleave - 1) * stages + waits + warmup.slack
        ahead = min(len(visits), ahead)
        steady = [step for pair in zip(forwards[ahead:], backwards, strict=False) for step in pair]
        steps = forwards[:ahead] + steady + backwards[len(visits) - ahead :]
        pattern.append([step for step in steps if step[0] < slots])
    return pattern
