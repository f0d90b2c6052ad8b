"""Lowers a simulated schedule to a program for each rank, in passes that each add one kind of action.

All ranks take their actions from one global order, that of the simulated times. So the programs finish even where a
send blocks until its receive, and operations are matched by order alone.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from optimus_lightning.schedule.actions import Action, Message, Op
from optimus_lightning.schedule.simulator import Simulation

_RELEASE_LAG = 2  # tasks between a message's simulated use and the wait for its send, so that the wait rarely blocks
_BEFORE, _START, _END = range(3)  # breaks ties between the events of one action

Program = list[Action]
Messages = dict[int, list[Message]]


class Event(NamedTuple):
    """Some ranks start an action, or have ``ended`` it."""

    ranks: Sequence[int]
    action: Action
    ended: bool = False


def lower(simulation: Simulation, only: int | None = None) -> list[Program]:
    """One program for each rank. With ``only``, just that rank's is complete."""
    outgoing, incoming = _messages(simulation, only)
    near = {
        task for task, rank in enumerate(simulation.rank) if only is None or 0 <= only - rank < simulation.graph.tp_size
    }
    events = order_by_time(simulation, near | outgoing.keys() | incoming.keys())
    events = count_weight_slices(events, simulation.schedule.slices())
    if "dp" in simulation.graph.overlaps:
        events = add_reduce_grad(events, simulation)
    programs: list[Program] = [[] for _ in range(simulation.graph.size)]
    for ranks, action, ended in add_releases(add_send_recv(events, outgoing), incoming, simulation):
        for rank in () if ended else ranks:
            programs[rank].append(action)
    return programs


def order_by_time(simulation: Simulation, tasks: set[int]) -> Iterator[Event]:
    """The starts and ends of the actions on these tasks, with an ``ADVANCE`` wherever an LLM task's wait is used."""
    timed: list[tuple[float, int, int, int, Action]] = []
    for index, (action, start, end) in enumerate(simulation.played):
        if action.task.number in tasks:
            timed += [(start, index, _START, 0, action), (end, index, _END, 0, action)]
            turns = simulation.turns.get(action.task.number, ()) if action.op is Op.RUN else ()
            for turn in (turn for turn in turns if not turn.in_collectives):
                advance = Action(Op.ADVANCE, simulation.graph.tasks[turn.task], turn.seconds)
                timed.append((turn.start, index, _BEFORE, turn.task, advance))
    timed.sort()
    return (Event(simulation.ranks_of(action.task.number), action, phase == _END) for _, _, phase, _, action in timed)


def count_weight_slices(events: Iterable[Event], slices: Counter[int]) -> Iterator[Event]:
    """Tell each ``BACKWARD_WEIGHT`` how many are left of its backward's."""
    for event in events:
        if event.action.op is Op.BACKWARD_WEIGHT and not event.ended:
            task = event.action.task
            event = Event(event.ranks, Action(Op.BACKWARD_WEIGHT, task, slices[task.number]))
            slices[task.number] -= 1
        yield event


def add_reduce_grad(events: Iterable[Event], simulation: Simulation) -> Iterator[Event]:
    """Sum the gradients once a stage's last LLM action has ended, beside whatever encoder work is left."""
    closing = {id(simulation.played[index][0]) for index in simulation.closing.values()}
    for event in events:
        yield event
        if event.ended and id(event.action) in closing:
            yield Event(event.ranks, Action(Op.REDUCE_GRAD, event.action.task))


def add_send_recv(events: Iterable[Event], outgoing: Messages) -> Iterator[Event]:
    """Both ends of a transfer are posted when its producer ends."""
    for event in events:
        yield event
        op, task, *_ = event.action
        for message in outgoing.get(task.number, ()) if event.ended and op is Op.RUN else ():
            yield Event((message.source,), Action(Op.SEND, task, message=message))
            yield Event((message.target,), Action(Op.RECV, task, message=message))


def add_releases(events: Iterable[Event], incoming: Messages, simulation: Simulation) -> Iterator[Event]:
    """A sender frees a message's buffers a few tasks after the consumer is expected to have used it."""
    graph, started = simulation.graph, Counter[int]()
    used: list[deque[tuple[int, Event]]] = [deque() for _ in range(graph.size)]
    for event in events:
        op, task, *_ = event.action
        if event.ended and op is Op.RUN:
            for message in incoming.get(task.number, ()):
                release = Event((message.source,), Action(Op.RELEASE, graph.tasks[message.producer], message=message))
                used[message.source].append((started[message.source] + _RELEASE_LAG, release))
        elif not event.ended and op in (Op.RUN, Op.BEGIN):
            for rank in event.ranks:
                while used[rank] and used[rank][0][0] <= started[rank]:
                    yield used[rank].popleft()[1]
                started[rank] += op is Op.RUN
        yield event
    yield from (release for queue in used for _, release in queue)


def routes(producers: range, consumers: range) -> list[tuple[int, int]]:
    """Which ranks send a value to which, between those of two tasks.

    A value is whole on every rank of its task, or cut along the sequence between tasks with as many. Its gradient is
    the sum of what the ranks hold. So forwards fan out to more ranks, and backwards fan in along the same pairs.
    """
    tp_ranks = range(max(len(producers), len(consumers)))
    return [(producers[tp_rank % len(producers)], consumers[tp_rank % len(consumers)]) for tp_rank in tp_ranks]


def _messages(simulation: Simulation, only: int | None) -> tuple[Messages, Messages]:
    """The results that cross ranks, by producer and by consumer, in the order that they are needed."""
    graph, ranks_of = simulation.graph, simulation.ranks_of
    near = [only is None or 0 <= only - rank < graph.tp_size for rank in simulation.rank]
    messages = [
        Message(need, task, *pair)
        for task, needs in enumerate(graph.needs)
        for need in needs
        if near[task] or near[need]
        for pair in routes(ranks_of(need), ranks_of(task))
    ]
    outgoing: Messages = {}
    incoming: Messages = {}
    for message in sorted(messages, key=lambda m: simulation.begun.get(m.consumer, simulation.start[m.consumer])):
        if message.source != message.target and only in (None, message.source, message.target):
            outgoing.setdefault(message.producer, []).append(message)
            incoming.setdefault(message.consumer, []).append(message)
    return outgoing, incoming
