"""Policies order a graph's tasks. Each yields candidate schedules, the most promising first."""

from collections.abc import Callable, Iterator

from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.policies.auto import auto
from optimus_lightning.schedule.policies.dip import dip
from optimus_lightning.schedule.policies.disttrain import disttrain
from optimus_lightning.schedule.policies.one_f_one_b import chained
from optimus_lightning.schedule.policies.optimus import optimus
from optimus_lightning.schedule.policies.phases import phases

POLICIES: dict[str, Callable[[Graph], Iterator[Schedule]]] = {
    "auto": auto,
    "first_stage": chained,
    "balanced": chained,
    "phases": phases,
    "optimus": optimus,
    "disttrain": disttrain,
    "dip": dip,
}
