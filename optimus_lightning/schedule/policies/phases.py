"""``phases``: all encoder forwards, then the LLM pipeline, then all encoder backwards."""

from collections.abc import Iterator
from dataclasses import replace

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import when_ready
from optimus_lightning.schedule.policies.memory import encoder_budgets
from optimus_lightning.schedule.policies.one_f_one_b import one_f_one_b, warmups
from optimus_lightning.schedule.policies.ordering import as_given
from optimus_lightning.schedule.policies.sharing import Shares


def phases(graph: Graph) -> Iterator[Schedule]:
    """Spread the pieces evenly, largest first. Those past a rank's memory budget are recomputed."""
    chains, shares = [chain for chains in graph.pieces for chain in chains], Shares(graph)
    for chain in sorted(chains, key=lambda chain: -graph.load(chain)):
        shares.give(chain)
    forwards: list[list[int]] = [[] for _ in range(graph.seats)]
    for task, first in shares.seats.items():
        for seat in range(first, first + graph.width[task]):
            forwards[seat].append(task)
    budgets = zip(forwards, encoder_budgets(graph), strict=True)
    recomputed = frozenset(task for tasks, budget in budgets for task in _beyond(graph, tasks, budget))
    order = as_given(graph)
    if graph.regular:
        for warmup in warmups(graph):
            yield replace(shares.around(chains, one_f_one_b(graph, order, warmup)), recomputed=recomputed)
        return
    listed = when_ready(graph, order)
    rest = [
        [task for task in tasks if task & ~1 not in shares.seats and not graph.is_step(task)] for tasks in listed.orders
    ]
    yield replace(shares.around(chains, rest, listed.lanes), recomputed=recomputed)


def _beyond(graph: Graph, tasks: list[int], room: float) -> Iterator[int]:
    sizes = [graph.size[task] for task in tasks]
    if sum(sizes) > room:
        room -= max(sizes)  # for the piece that is being recomputed
    for task, size in zip(tasks, sizes, strict=True):
        if size <= room:
            room -= size
        else:
            yield task
