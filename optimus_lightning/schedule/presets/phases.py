"""``phases``: all encoder forwards, then the LLM pipeline, then all encoder backwards."""

from collections.abc import Iterator
from dataclasses import replace

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.placement import STEP
from optimus_lightning.schedule.policies.greedy import when_ready
from optimus_lightning.schedule.policies.memory import encoder_budgets
from optimus_lightning.schedule.policies.one_f_one_b import one_f_one_b, warmups
from optimus_lightning.schedule.policies.ordering import as_given
from optimus_lightning.schedule.policies.sharing import Shares
from optimus_lightning.schedule.preset import Encoders, Preset


def candidates(graph: Graph) -> Iterator[Schedule]:
    """Spread the encoder microbatches evenly, largest first. Those past a rank's memory budget are recomputed."""
    chains, shares = [chain for chains in graph.encoders for chain in chains], Shares(graph)
    for chain in sorted(chains, key=lambda chain: -graph.load(chain)):
        shares.give(chain)
    forwards: list[list[int]] = [[] for _ in range(graph.size)]
    for task, first in shares.ranks.items():
        for rank in range(first, first + graph.tp_sizes[task]):
            forwards[rank].append(task)
    budgets = zip(forwards, encoder_budgets(graph), strict=True)
    recomputed = frozenset(task for tasks, budget in budgets for task in _beyond(graph, tasks, budget))
    order = as_given(graph)
    if graph.regular:
        for warmup in warmups(graph):
            yield replace(shares.around(chains, one_f_one_b(graph, order, warmup)), recomputed=recomputed)
        return
    listed = when_ready(graph, order)
    orders = ([one.task.number for one in actions if one.task.kind.module != STEP] for actions in listed.orders)
    rest = [[task for task in tasks if graph.forward_of[task] not in shares.ranks] for tasks in orders]
    yield replace(shares.around(chains, rest, listed.tp_ranks), recomputed=recomputed)


def _beyond(graph: Graph, tasks: list[int], budget: float) -> Iterator[int]:
    sizes = [graph.activations[task] for task in tasks]
    if sum(sizes) > budget:
        budget -= max(sizes)  # for the one that is being recomputed
    for task, size in zip(tasks, sizes, strict=True):
        if size <= budget:
            budget -= size
        else:
            yield task


PRESET = Preset(name="phases", candidates=candidates, encoders=Encoders.EVERY_STAGE, interleaves=True)
