"""1F1B and interleaved 1F1B."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import with_generators
from optimus_lightning.schedule.policies.sharing import Shares


def one_f_one_b(graph: Graph, order: Sequence[int], long_warmup: bool, movable: bool = False) -> list[list[int]]:
    """Each stage's tasks, with the microbatches entering in ``order``.

    Tasks that any stage can run are left out, or go on the first stage if ``movable``.

    Stage ``r`` warms up with ``(P-1-r) + (V-1)P`` forwards. ``long_warmup`` doubles the first term, as Megatron-LM
    does when it interleaves: that tolerates slow transfers and uneven tasks, but needs encoder features earlier.
    """
    forwards: list[list[list[int]]] = [[[] for _ in range(graph.placement.positions)] for _ in order]
    for slot, microbatch in enumerate(order):
        for chain in (*graph.pieces[microbatch], graph.llm[microbatch]):
            for task in chain:
                position = graph.position[task]
                if position is not None or movable:
                    forwards[slot][position or 0].append(task)
    orders: list[list[int]] = []
    if graph.placement.v_shape:
        pattern = _v_pattern(graph.stages, len(order))
    else:
        pattern = _pattern(graph.stages, graph.placement.interleave, len(order), long_warmup)
    for steps in pattern:
        orders.append([])
        for slot, position, backward in steps:
            tasks = forwards[slot][position]
            orders[-1] += [task + 1 for task in reversed(tasks)] if backward else tasks
    return orders


def warmups(graph: Graph) -> tuple[bool, ...]:
    """The values of ``long_warmup`` worth trying. Without interleaving, a long one would outgrow 1F1B's memory."""
    return (False, True) if graph.placement.interleave > 1 and not graph.placement.v_shape else (False,)


def chained(graph: Graph) -> Iterator[Schedule]:
    """The baselines, whose encoders are links of the pipeline: microbatches run in the order that they came."""
    if graph.placement.generators:
        yield with_generators(graph, range(len(graph.microbatches)))
        return
    lanes: dict[int, int] = {}
    for chains in graph.pieces if graph.lanes > 1 else ():
        shares = Shares(graph)  # an encoder that is narrower than the LLM has a copy on several lanes
        for chain in chains:
            shares.give(chain, stage=0)
        lanes |= shares.lanes()
    for long_warmup in warmups(graph):
        yield Schedule(one_f_one_b(graph, range(len(graph.microbatches)), long_warmup, movable=True), lanes=lanes)


def v_beat(stages: int, position: int, backward: bool) -> int:
    """When a microbatch reaches a task of a V, if one enters every 6 beats.

    Passes that take 4 beats a stage on the way down and 2 on the way up keep as many activations as 1F1B.
    """
    hops = 2 * stages - 1 - position if backward else position
    return (6 * stages - 4) * backward + (4 * hops if hops < stages else 2 * (stages + hops) - 3)


@lru_cache(maxsize=32)
def _v_pattern(stages: int, slots: int) -> list[list[tuple[int, int, bool]]]:
    return [
        sorted(
            product(range(slots), (stage, 2 * stages - 1 - stage), (False, True)),
            key=lambda step: 6 * step[0] + v_beat(stages, *step[1:]),
        )
        for stage in range(stages)
    ]


@lru_cache(maxsize=32)
def _pattern(stages: int, interleave: int, slots: int, long_warmup: bool) -> list[list[tuple[int, int, bool]]]:
    """Each stage's (slot, position, backward) steps.

    Interleaving moves microbatches in groups of ``stages``. A last, smaller group is padded and the padding dropped:
    removing tasks from a valid order leaves a valid one.
    """
    visits = [
        (slot, lap)
        for group in range(0, slots, stages)
        for lap in range(interleave)
        for slot in range(group, group + stages)
    ]
    pattern = []
    for stage in range(stages):
        forwards = [(slot, lap * stages + stage, False) for slot, lap in visits]
        backwards = [(slot, (interleave - 1 - lap) * stages + stage, True) for slot, lap in visits]
        warmup = min(len(visits), (stages - 1 - stage) * (1 + long_warmup) + (interleave - 1) * stages)
        steady = [step for pair in zip(forwards[warmup:], backwards, strict=False) for step in pair]
        steps = forwards[:warmup] + steady + backwards[len(visits) - warmup :]
        pattern.append([step for step in steps if step[0] < slots])
    return pattern
