"""``dip``: each module in segments of its own, interleaved by the priorities of its batches."""

from collections.abc import Iterator, Sequence

from optimus_lightning.schedule.actions import Task
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.policies.greedy import Rules
from optimus_lightning.schedule.policies.memory import usual_budget
from optimus_lightning.schedule.policies.ordering import best_fit, light_ends
from optimus_lightning.schedule.policies.recompute import within_limit
from optimus_lightning.schedule.preset import Encoders, Preset

Group = tuple[str, int]  # the segments of one module in one batch, which share a priority


def candidates(graph: Graph) -> Iterator[Schedule]:
    """The quick schedules. The search in ``schedule.search`` starts from them."""
    return (interleave(graph, ranking) for ranking in quick_rankings(graph))


def quick_rankings(graph: Graph) -> Iterator[list[Group]]:
    """The encoders run some microbatches ahead of the LLM."""
    deep = max(1, graph.pp - 1)
    orders = light_ends(graph, deep, deep), light_ends(graph, 1, deep), best_fit(graph)
    for order, lead in zip(orders, (2 * graph.pp, 0, deep), strict=True):
        slots, encoders = {batch: slot for slot, batch in enumerate(order)}, graph.placement.encoders
        groups = dict.fromkeys(_group(graph.tasks[chain[0]]) for chain in graph.chains())
        ahead = lead * graph.placement.balance_replicas / graph.rows + 0.5
        yield sorted(groups, key=lambda group: slots[group[1]] - ahead * (group[0] in encoders))


def interleave(graph: Graph, ranking: Sequence[Group]) -> Schedule:
    """The schedule for a ranking of the groups. One made for a forecast step may lack some, which then go last."""
    ranks = {group: rank for rank, group in enumerate(ranking)}
    priority = [ranks.get(_group(task), len(ranks)) for task in graph.tasks]
    order = sorted(range(len(graph.batches)), key=lambda batch: ranks.get((LLM, batch), len(ranks)))
    return within_limit(graph, Rules(order, usual_budget(graph), priority=priority))


def _group(task: Task) -> Group:
    return task.kind.module if task.encodes else LLM, task.batch


PRESET = Preset(name="dip", candidates=candidates, encoders=Encoders.SEGMENTS, follows_memory_limit=True, searches=True)
