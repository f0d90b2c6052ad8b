"""``gpipe``: all forwards and then all backwards, with the encoders on the first stage."""

from collections.abc import Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.merging import with_steps
from optimus_lightning.schedule.preset import Encoders, Preset


def candidates(graph: Graph) -> Iterator[Schedule]:
    """Each stage's own tasks. ``with_steps`` fits in the code of the user's step."""
    forwards: list[list[int]] = [[] for _ in range(graph.stages)]
    for task in sorted(task for chain in graph.chains() for task in chain):
        forwards[graph.homes[task] or 0].append(task)
    yield with_steps(graph, [[*own, *(graph.twin[task] for task in reversed(own))] for own in forwards], {})


PRESET = Preset(name="gpipe", candidates=candidates, encoders=Encoders.FIRST_STAGE, balances=False)
