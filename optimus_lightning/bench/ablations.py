"""Presets with a part of their method taken away, as their papers' ablations have them."""

from collections.abc import Iterator

from optimus_lightning.runtime.scheduler import Scheduler
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies import POLICIES
from optimus_lightning.schedule.policies.dip import interleave
from optimus_lightning.schedule.policies.greedy import Rules, play
from optimus_lightning.schedule.policies.memory import deep_room
from optimus_lightning.schedule.policies.one_f_one_b import chained
from optimus_lightning.schedule.policies.ordering import as_given

GAPS = {"optimus_coarse": (), "optimus_pp": ("pp",), "optimus_dp": ("pp", "dp")}


def _dip_unordered(graph: Graph) -> Iterator[Schedule]:
    modules = [*graph.placement.encoders, *graph.placement.chunks]
    groups = {(task.kind.module, task.batch) for task in graph.tasks if task.kind.module in modules}
    yield interleave(graph, sorted(groups, key=lambda group: (group[1], modules.index(group[0]))))


def _disttrain_unordered(graph: Graph) -> Iterator[Schedule]:
    yield play(graph, Rules(as_given(graph), deep_room(graph)))


_POLICIES = {"dip_segments": chained, "dip_unordered": _dip_unordered, "disttrain_unordered": _disttrain_unordered}


def swap_policy(name: str, scheduler: Scheduler) -> None:
    """If the contender has a policy of its own, run that on its preset's placement."""
    if name in _POLICIES:
        POLICIES[name] = _POLICIES[name]
        scheduler.presets = (name,)
