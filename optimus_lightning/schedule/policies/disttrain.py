"""``disttrain``: encoders, LLM and generators on stages of their own, with the batches reordered."""

from collections.abc import Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import Rules, play
from optimus_lightning.schedule.policies.memory import deep_room
from optimus_lightning.schedule.policies.ordering import as_given, best_fit


def disttrain(graph: Graph) -> Iterator[Schedule]:
    for order in (best_fit(graph), as_given(graph)):
        yield play(graph, Rules(order, deep_room(graph)))
