"""``dip``: each module in segments of its own, interleaved by their priorities."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.policies.greedy import Rules
from optimus_lightning.schedule.policies.memory import usual_budget
from optimus_lightning.schedule.policies.ordering import best_fit, heavy_first, light_ends
from optimus_lightning.schedule.policies.recompute import within_limit
from optimus_lightning.schedule.preset import Encoders, Preset


class Segment(NamedTuple):
    """One batch's pass over all stages, in one interleave round. Its tasks share a priority."""

    batch: int
    round: int
    module: str
    backward: bool


def candidates(graph: Graph) -> Iterator[Schedule]:
    """The quick schedules. The search in ``schedule.search`` starts from them."""
    return (interleave(graph, ranking) for ranking in quick_rankings(graph))


def quick_rankings(graph: Graph) -> Iterator[list[Segment]]:
    """The encoders run some microbatches ahead of the LLM, and the backwards of a round stay together.

    If old batches always went first, the last one's backward would pass through all its rounds alone.
    """
    deep, segments = max(1, graph.pp - 1), dict.fromkeys(segments_of(graph))
    orders = heavy_first(graph, 1, deep), light_ends(graph, deep, deep), best_fit(graph)
    batches = graph.placement.balance_replicas / graph.rows  # that make a microbatch for each replica
    for order, lead, lag in zip(orders, (0, 2 * graph.pp, deep), (2 * graph.pp, graph.pp, 0), strict=True):
        slots, places = {batch: slot for slot, batch in enumerate(order)}, {}
        for one in segments:
            ahead = lag * one.round if one.backward else (lead + 0.5) * (one.module in graph.placement.encoders)
            places[one] = slots[one.batch] - ahead * batches
        yield sorted(places, key=places.__getitem__)


def interleave(graph: Graph, ranking: Sequence[Segment]) -> Schedule:
    """The schedule for a ranking. One made for a forecast step may lack some segments, which then go last."""
    ranks = {segment: rank for rank, segment in enumerate(ranking)}
    priority = [ranks.get(segment, len(ranks)) for segment in segments_of(graph)]
    entering = {one.batch: rank for one, rank in reversed(ranks.items()) if one.module == LLM and not one.backward}
    order = sorted(range(len(graph.batches)), key=lambda batch: entering.get(batch, len(ranks)))
    return within_limit(graph, Rules(order, usual_budget(graph), priority=priority))


def segments_of(graph: Graph) -> Iterator[Segment]:
    """Each task's. The step's own code needs no priority, and counts as part of the LLM's first round."""
    first = graph.placement.chunks[LLM][0].virtual_stage or 0
    for task in graph.tasks:
        virtual_stage = first if task.virtual_stage is None else task.virtual_stage
        module = task.kind.module if task.encodes else LLM
        yield Segment(task.batch, virtual_stage // graph.pp, module, task.kind.backward)


PRESET = Preset(name="dip", candidates=candidates, encoders=Encoders.SEGMENTS, follows_memory_limit=True, searches=True)
