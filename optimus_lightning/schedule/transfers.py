"""Adds sends and receives to a schedule."""

from collections import deque
from typing import Literal, NamedTuple

from optimus_lightning.schedule.graph import Graph
from optimus_lightning.schedule.simulator import Simulation

INPUTS = -1  # stands for the stage that loaded a microbatch, as the producer of pixels or consumer of their gradient
_RELEASE_LAG = 2  # tasks between a message's simulated use and the wait for its send, so that the wait rarely blocks


class Message(NamedTuple):
    """The result of task ``producer`` on stage ``source``, for task ``consumer`` on stage ``target``."""

    producer: int
    consumer: int
    source: int
    target: int


class Transfer(NamedTuple):
    """``send`` and ``receive`` start a transfer. ``release`` waits for a send to end, and frees its buffers."""

    verb: Literal["send", "receive", "release"]
    message: Message


Program = list[int | Transfer]


def add_transfers(simulation: Simulation) -> list[Program]:
    """One program per stage.

    All stages issue their transfers in one global order, that of the simulated send times. So the programs finish
    even where a send blocks until its receive, and operations are matched by order alone.
    """
    graph, stage_of = simulation.graph, simulation.stage
    outgoing, incoming = _messages(simulation)
    programs: list[Program] = [[] for _ in range(graph.stages)]
    started = [0] * graph.stages
    used: list[deque[tuple[int, Message]]] = [deque() for _ in range(graph.stages)]

    def send(producer: int) -> None:
        for message in outgoing.get(producer, ()):
            programs[message.source].append(Transfer("send", message))
            programs[message.target].append(Transfer("receive", message))

    events = [(simulation.start[task], 2 * index, task) for index, task in enumerate(simulation.sequence)]
    events += [(simulation.end[task], 2 * index + 1, task) for index, task in enumerate(simulation.sequence)]
    send(INPUTS)
    for _, event, task in sorted(events):
        stage = stage_of[task]
        if event % 2:
            send(task)
            for message in incoming.get(task, ()):
                used[message.source].append((started[message.source] + _RELEASE_LAG, message))
            continue
        while used[stage] and used[stage][0][0] <= started[stage]:
            programs[stage].append(Transfer("release", used[stage].popleft()[1]))
        programs[stage].append(task)
        started[stage] += 1
    for message in [message for queue in used for _, message in queue] + incoming.get(INPUTS, []):
        programs[message.source].append(Transfer("release", message))
    return programs


def _messages(simulation: Simulation) -> tuple[dict[int, list[Message]], dict[int, list[Message]]]:
    """The results that cross stages, by producer and by consumer, in the order that they are needed."""
    graph, stage_of = simulation.graph, simulation.stage
    messages = [
        Message(need, task, stage_of[need], stage_of[task]) for task, needs in enumerate(graph.needs) for need in needs
    ]
    for microbatch, chains in zip(graph.microbatches, graph.pieces, strict=True):
        for piece, (first, *_) in zip(microbatch.pieces, chains, strict=True):
            messages.append(Message(INPUTS, first, microbatch.owner, stage_of[first]))
            if piece.differentiable:
                messages.append(Message(first + 1, INPUTS, stage_of[first], microbatch.owner))
    outgoing: dict[int, list[Message]] = {}
    incoming: dict[int, list[Message]] = {}
    for message in sorted(messages, key=lambda message: simulation.start[message.consumer]):
        if message.source != message.target:
            outgoing.setdefault(message.producer, []).append(message)
            incoming.setdefault(message.consumer, []).append(message)
    return outgoing, incoming


def producers(graph: Graph, task: int) -> list[int]:
    """Where a task's inputs come from, in the order that it takes them."""
    kind, _, piece, *_ = graph.tasks[task]
    return [INPUTS] if piece is not None and kind.chunk == 0 and not kind.backward else graph.needs[task]
