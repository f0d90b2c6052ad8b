"""``dip``: each module in segments of its own, interleaved by the priorities of its microbatches."""

from collections.abc import Iterator, Sequence

from optimus_lightning.plan.placement import LLM
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import Rules
from optimus_lightning.schedule.policies.memory import usual_room
from optimus_lightning.schedule.policies.ordering import best_fit, light_ends
from optimus_lightning.schedule.policies.thrift import within_limit

Group = tuple[str, int]  # the segments of one module in one microbatch, which share a priority


def dip(graph: Graph) -> Iterator[Schedule]:
    """The quick schedules. The search in ``schedule.search`` starts from them."""
    return (interleave(graph, ranking) for ranking in quick_rankings(graph))


def quick_rankings(graph: Graph) -> Iterator[list[Group]]:
    """The encoders run some microbatches ahead of the LLM."""
    deep = max(1, graph.pp - 1)
    for order, lead in (
        (light_ends(graph, deep, deep), 2 * graph.pp),
        (light_ends(graph, 1, deep), 0),
        (best_fit(graph), deep),
    ):
        slots, encoders = {microbatch: slot for slot, microbatch in enumerate(order)}, graph.placement.encoders
        groups = dict.fromkeys((task.kind.module, task.microbatch) for task in graph.tasks)
        yield sorted(groups, key=lambda group: slots[group[1]] - (lead + 0.5) * (group[0] in encoders))


def interleave(graph: Graph, ranking: Sequence[Group]) -> Schedule:
    """``ranking`` may come from a batch that was only expected. The groups that it lacks go last."""
    ranks = {group: rank for rank, group in enumerate(ranking)}
    priority = [ranks.get((task.kind.module, task.microbatch), len(ranks)) for task in graph.tasks]
    order = sorted(range(len(graph.microbatches)), key=lambda microbatch: ranks.get((LLM, microbatch), len(ranks)))
    return within_limit(graph, Rules([order], usual_room(graph), priority=priority))
