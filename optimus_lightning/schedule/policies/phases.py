"""``phases``: all encoder forwards, then the LLM pipeline, then all encoder backwards."""

from collections.abc import Iterator, Sequence

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.memory import encoder_budgets
from optimus_lightning.schedule.policies.one_f_one_b import one_f_one_b, warmups


def phases(graph: Graph) -> Iterator[Schedule]:
    """Spread the pieces evenly, largest first. Those past a stage's memory budget are recomputed."""
    forwards: list[list[int]] = [[] for _ in range(graph.stages)]
    loads = [0.0] * graph.stages
    for task in sorted((chain[0] for chains in graph.pieces for chain in chains), key=lambda task: -graph.cost[task]):
        stage = loads.index(min(loads))
        forwards[stage].append(task)
        loads[stage] += graph.cost[task]
    budgets = zip(forwards, encoder_budgets(graph), strict=True)
    recomputed = frozenset(task for tasks, budget in budgets for task in _beyond(graph, tasks, budget))
    for long_warmup in warmups(graph):
        llm = one_f_one_b(graph, range(len(graph.microbatches)), long_warmup)
        yield Schedule(around([sorted(tasks) for tasks in forwards], llm), recomputed)


def _beyond(graph: Graph, tasks: list[int], room: float) -> Iterator[int]:
    sizes = [graph.size[task] for task in tasks]
    if sum(sizes) > room:
        room -= max(sizes)  # for the piece that is being recomputed
    for task, size in zip(tasks, sizes, strict=True):
        if size <= room:
            room -= size
        else:
            yield task


def around(forwards: Sequence[list[int]], llm: Sequence[list[int]]) -> list[list[int]]:
    """Each stage's encoder forwards before its LLM tasks, and their backwards after."""
    return [[*ahead, *middle, *(task + 1 for task in ahead)] for ahead, middle in zip(forwards, llm, strict=True)]
