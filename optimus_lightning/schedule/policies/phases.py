"""``phases``: all encoder forwards, then the LLM pipeline, then all encoder backwards."""

from collections.abc import Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import with_generators
from optimus_lightning.schedule.policies.memory import encoder_budgets
from optimus_lightning.schedule.policies.one_f_one_b import one_f_one_b, warmups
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
    if graph.placement.generators:
        llm = with_generators(graph.without_pieces(), range(len(graph.microbatches))).orders
        yield shares.around(chains, llm, recomputed)
        return
    for long_warmup in warmups(graph):
        yield shares.around(chains, one_f_one_b(graph, range(len(graph.microbatches)), long_warmup), recomputed)


def _beyond(graph: Graph, tasks: list[int], room: float) -> Iterator[int]:
    sizes = [graph.size[task] for task in tasks]
    if sum(sizes) > room:
        room -= max(sizes)  # for the piece that is being recomputed
    for task, size in zip(tasks, sizes, strict=True):
        if size <= room:
            room -= size
        else:
            yield task
