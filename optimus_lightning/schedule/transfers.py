"""Turns a schedule into a program for each rank, with its sends, receives and gradient sums."""

from collections import deque
from typing import Literal, NamedTuple

from optimus_lightning.schedule.simulator import Simulation

_RELEASE_LAG = 2  # tasks between a message's simulated use and the wait for its send, so that the wait rarely blocks


class Message(NamedTuple):
    """The result of task ``producer`` on seat ``source``, for task ``consumer`` on seat ``target``."""

    producer: int
    consumer: int
    source: int
    target: int


class Transfer(NamedTuple):
    """``send`` and ``receive`` start a transfer. ``release`` waits for a send to end, and frees its buffers."""

    verb: Literal["send", "receive", "release"]
    message: Message


class Begin(NamedTuple):
    """Takes in an encoder task as a guest of the LLM tasks that follow."""

    task: int


class Advance(NamedTuple):
    """Runs a guest for a part of its time, while the next LLM task's input is on its way."""

    task: int
    seconds: float


class Weigh(NamedTuple):
    """Computes the next slice of the weight gradients that a backward has put off, of ``slices`` that are left."""

    task: int
    slices: int


class Reduce(NamedTuple):
    """Starts to sum the LLM's gradients over its replicas."""


Program = list[int | Transfer | Begin | Advance | Weigh | Reduce]


def add_transfers(simulation: Simulation, only: int | None = None) -> list[Program]:
    """One program per seat. With ``only``, just that seat's is complete.

    All ranks issue their transfers and shared tasks in one global order, that of the simulated times. So the programs
    finish even where a send blocks until its receive, and operations are matched by order alone.
    """
    graph, seats = simulation.graph, simulation.seat
    outgoing, incoming = _messages(simulation, only)
    programs: list[Program] = [[] for _ in range(graph.seats)]
    started = [0] * graph.seats
    used: list[deque[tuple[int, Message]]] = [deque() for _ in range(graph.seats)]
    slices, weights = simulation.schedule.slices(), simulation.schedule.weights
    closing = {task for task, _ in simulation.closing.values() if "dp" in graph.gaps}

    events: list[tuple[float, float, int, Advance | Weigh | Reduce | None]] = []
    for index, entry in enumerate(simulation.sequence):
        task = max(entry, ~entry)
        if not (only is None or task in outgoing or task in incoming or 0 <= only - seats[task] < graph.lanes):
            continue
        events.append((simulation.begun[~entry] if entry < 0 else simulation.start[entry], 2 * index, entry, None))
        if entry >= 0:
            events.append((simulation.end[entry], 2 * index + 1, entry, None))
        for number, (backward, start, _) in enumerate(simulation.weighed.get(entry, ()), 1):
            events.append((start, 2 * index + 1.25 - 0.25 / (number + 1), entry, Weigh(backward, slices[backward])))
            slices[backward] -= 1
            if entry in closing and number == len(weights[entry]):
                events.append((start, 2 * index + 1.25, entry, Reduce()))
        for guest, start, seconds, in_gaps in simulation.turns.get(entry, ()):
            events += [] if in_gaps else [(start, 2 * index - 0.5, guest, Advance(guest, seconds))]
    for _, event, entry, action in sorted(events):
        task = max(entry, ~entry)
        if action is not None:
            for seat in simulation.team(task):
                programs[seat].append(action)
            continue
        if event % 2:
            for message in outgoing.get(task, ()):
                programs[message.source].append(Transfer("send", message))
                programs[message.target].append(Transfer("receive", message))
            for message in incoming.get(task, ()):
                used[message.source].append((started[message.source] + _RELEASE_LAG, message))
            for seat in simulation.team(task) if task in closing and task not in weights else ():
                programs[seat].append(Reduce())
            continue
        for seat in simulation.team(task):
            while used[seat] and used[seat][0][0] <= started[seat]:
                programs[seat].append(Transfer("release", used[seat].popleft()[1]))
            programs[seat].append(Begin(task) if entry < 0 else task)
            started[seat] += entry >= 0
    for message in (message for queue in used for _, message in queue):
        programs[message.source].append(Transfer("release", message))
    return programs


def routes(producers: range, consumers: range) -> list[tuple[int, int]]:
    """Which seats send a value to which, between the teams of two tasks.

    A value is whole on every lane of its team, or cut along the sequence between teams of one width. Its gradient is
    the sum of what the lanes hold. So forwards fan out to a wider team, and backwards fan in along the same pairs.
    """
    lanes = range(max(len(producers), len(consumers)))
    return [(producers[lane % len(producers)], consumers[lane % len(consumers)]) for lane in lanes]


def _messages(simulation: Simulation, only: int | None) -> tuple[dict[int, list[Message]], dict[int, list[Message]]]:
    """The results that cross ranks, by producer and by consumer, in the order that they are needed."""
    graph, team = simulation.graph, simulation.team
    near = [only is None or 0 <= only - seat < graph.lanes for seat in simulation.seat]
    messages = [
        Message(need, task, *pair)
        for task, needs in enumerate(graph.needs)
        for need in needs
        if near[task] or near[need]
        for pair in routes(team(need), team(task))
    ]
    outgoing: dict[int, list[Message]] = {}
    incoming: dict[int, list[Message]] = {}
    for message in sorted(messages, key=lambda m: simulation.begun.get(m.consumer, simulation.start[m.consumer])):
        if message.source != message.target and only in (None, message.source, message.target):
            outgoing.setdefault(message.producer, []).append(message)
            incoming.setdefault(message.consumer, []).append(message)
    return outgoing, incoming
