"""Lowers a simulated schedule to a program for each rank, in named passes.

All ranks take their actions from one global order, that of the simulated times. So the programs finish even where a
send blocks until its receive, and operations are matched by order alone.
"""

from collections import deque
from collections.abc import Iterable
from functools import cache
from operator import itemgetter

from optimus_lightning.schedule.actions import Action, Message, Op
from optimus_lightning.schedule.simulator import Simulation

_RELEASE_LAG = 2  # tasks between a message's simulated use and the wait for its send, so that the wait rarely blocks

Program = list[Action]
Timed = dict[int, list[tuple[tuple[float, int], Action]]]  # by rank: (time, index in Simulation.played), action


def lower(simulation: Simulation, only: int | None = None) -> list[Program]:
    """One program for each rank. With ``only``, the other ranks' are empty. Ties keep the order of the passes."""
    ranks = range(simulation.graph.size)
    timed: Timed = {rank: [] for rank in ranks if only in (None, rank)}
    for add in (add_compute, add_send_recv, add_reduce_grad):
        add(timed, simulation)
    return [delay_releases(action for _, action in sorted(timed.get(rank, ()), key=itemgetter(0))) for rank in ranks]


def add_compute(timed: Timed, simulation: Simulation) -> None:
    """Add the schedule's own actions, with an ``ADVANCE`` wherever an overlapped task uses an LLM task's wait."""
    slices = simulation.schedule.slices()
    for index, (action, start, _) in enumerate(simulation.played):
        number = action.task.number
        for turn in simulation.turns.get(number, ()) if action.op is Op.RUN else ():
            for rank in () if turn.in_collectives else timed.keys() & simulation.ranks[turn.task]:
                advance = Action(Op.ADVANCE, simulation.graph.tasks[turn.task], turn.seconds)
                timed[rank].append(((turn.start, index), advance))
        if action.op is Op.BACKWARD_WEIGHT:
            action = Action(action.op, action.task, slices[number])
            slices[number] -= 1
        for rank in simulation.ranks[number]:
            if rank in timed:
                timed[rank].append(((start, index), action))


def add_send_recv(timed: Timed, simulation: Simulation) -> None:
    """Post both ends of each transfer when its producer ends, the most urgent first. Release it after its consumer."""
    graph, ranks, played = simulation.graph, simulation.ranks, enumerate(simulation.played)
    ends = {action.task.number: (end, index) for index, (action, _, end) in played if action.op is Op.RUN}
    for task in sorted(range(len(graph.tasks)), key=lambda task: simulation.begun.get(task, simulation.start[task])):
        for need in graph.needs[task]:
            for source, target in routes(ranks[need], ranks[task]):
                if source == target or (source not in timed and target not in timed):
                    continue
                producer, message = graph.tasks[need], Message(need, task, source, target)
                if source in timed:
                    timed[source].append((ends[need], Action(Op.SEND, producer, 0, message)))
                    timed[source].append((ends[task], Action(Op.RELEASE, producer, 0, message)))
                if target in timed:
                    timed[target].append((ends[need], Action(Op.RECV, producer, 0, message)))


def add_reduce_grad(timed: Timed, simulation: Simulation) -> None:
    """Sum a stage's gradients when the last of its replicas starts its last LLM action, or else after that action.

    A collective may block the host, so all its ranks have it at one place in the global order. It also joins other
    balance groups, whose orders are their own, so all take the stages in one sequence: from the last to the first.
    """
    graph, latest = simulation.graph, None
    if "dp" not in graph.overlaps or not simulation.closing:
        return
    moments = {stage: (simulation.played[index][1], index) for stage, index in simulation.closing.items()}
    for stage in reversed(range(graph.pp)):
        own = [moment for at, moment in moments.items() if at % graph.pp == stage]
        latest = max([*own, latest or min(moments.values())])
        for rank in (rank for rank in timed if graph.placement.grid.stage(rank) == stage):
            timed[rank].append((latest, Action(Op.REDUCE_GRAD, simulation.played[latest[1]][0].task)))


def delay_releases(actions: Iterable[Action]) -> Program:
    """Move each of a rank's releases a few tasks later."""
    program, held, started = [], deque[tuple[int, Action]](), 0
    for action in actions:
        if action.op is Op.RELEASE:
            held.append((started + _RELEASE_LAG, action))
            continue
        while held and held[0][0] <= started and action.op in (Op.RUN, Op.BEGIN):
            program.append(held.popleft()[1])
        started += action.op is Op.RUN
        program.append(action)
    return program + [release for _, release in held]


@cache
def routes(producers: range, consumers: range) -> list[tuple[int, int]]:
    """Which ranks send a value to which, between those of two tasks.

    A value is whole on every rank of its task, or cut along the sequence between tasks with as many. Its gradient is
    the sum of what the ranks hold. So forwards fan out to more ranks, and backwards fan in along the same pairs.
    """
    tp_ranks = range(max(len(producers), len(consumers)))
    return [(producers[tp_rank % len(producers)], consumers[tp_rank % len(consumers)]) for tp_rank in tp_ranks]
