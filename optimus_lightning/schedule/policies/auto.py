"""``auto``: split backwards, and encoder pieces wherever a stage of the pod would wait."""

from collections.abc import Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import Rules
from optimus_lightning.schedule.policies.memory import usual_room
from optimus_lightning.schedule.policies.ordering import light_ends
from optimus_lightning.schedule.policies.thrift import within_limit
from optimus_lightning.schedule.simulator import simulate


def auto(graph: Graph) -> Iterator[Schedule]:
    """Each order is played twice. The second time, stages that had to wait take fewer pieces."""
    room, deep = usual_room(graph), max(1, graph.pp - 1)
    for head, tail in ((2, graph.pp), (deep, deep), (1, 1)):
        rules = Rules(light_ends(graph, head, tail), room, split=True)
        yield (schedule := within_limit(graph, rules))
        yield within_limit(graph, rules._replace(waits=_waits(graph, schedule)))


def _waits(graph: Graph, schedule: Schedule) -> list[float]:
    """For each stage, the seconds that it idles before its last task ends."""
    simulation, waits = simulate(graph, schedule), []
    for order in schedule.orders:
        ends = [simulation.end[task] for task in order[-1:]]
        ends += [end for task in order[-1:] for *_, end in simulation.weighed.get(task, ())]
        busy = sum(graph.cost[task] * graph.width[task] for task in order) / graph.lanes
        waits.append(max(0.0, max(ends, default=0.0) - busy))
    return waits
