"""``disttrain``: encoders, LLM and generators on stages of their own, with the batches reordered."""

from collections.abc import Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.greedy import when_ready
from optimus_lightning.schedule.policies.ordering import as_given, best_fit
from optimus_lightning.schedule.preset import Encoders, Preset


def candidates(graph: Graph) -> Iterator[Schedule]:
    return (when_ready(graph, order) for order in (best_fit(graph), as_given(graph)))


PRESET = Preset(name="disttrain", candidates=candidates, encoders=Encoders.UNITS, overlaps_tp=True)
