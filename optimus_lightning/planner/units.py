"""DistTrain's orchestration: how many of a replica's stages each encoder, the LLM and each generator get."""

from collections.abc import Mapping

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.grid import Grid
from optimus_lightning.plan.placement import LLM
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.workload import ModuleShape, in_turn
from optimus_lightning.planner.degrees import option


def spans(grid: Grid, shapes: Mapping[str, ModuleShape], plans: Mapping[str, Plan]) -> dict[str, range]:
    """The slowest unit sets the beat. So giving the next stage to it, again and again, is the best there is."""
    names, llm = in_turn(shapes), plans[LLM]
    if llm.laps not in (None, 1) or len(llm.layers or ()) > grid.pp:
        raise OptimusError(f"schedule='disttrain' gives each stage one position, which contradicts llm={llm}.")
    given = {name: _given(name, plan, grid) for name, plan in plans.items() if name != LLM and plan.dp is not None}
    steps = {name: 1 if name == LLM else plans.get(name, Plan()).pp or 1 for name in names}
    pools = [(names, grid.pp)]
    if llm.layers is not None:
        used, at = [position for position, count in enumerate(llm.layers) if count], names.index(LLM)
        given[LLM] = used[-1] + 1 - used[0]
        pools = [(names[:at], used[0]), (names[at + 1 :], grid.pp - 1 - used[-1])]
    counts = steps | given
    for pool, stages in pools:
        while spare := stages - sum(counts[name] for name in pool):
            growing = [name for name in pool if name not in given and steps[name] <= spare]
            growing = [name for name in growing if name != LLM or counts[LLM] <= shapes[LLM].last_cut]
            if not growing:
                raise OptimusError(
                    f"schedule='disttrain' gives each module stages of its own, but {pool or 'no modules'} take "
                    f"{stages - spare} of them where there are {stages}. Change Trainer(devices=), the zeros in "
                    "llm=Plan(layers=), or the pp= and dp= in encoders=."
                )
            slowest = max(growing, key=lambda name: sum(shapes[name].work(0, None)) / counts[name])
            counts[slowest] += steps[slowest]
    starts = {name: sum(counts[other] for other in names[:index]) for index, name in enumerate(names)}
    return {name: range(starts[name], starts[name] + counts[name]) for name in names}


def _given(name: str, plan: Plan, grid: Grid) -> int:
    """``dp`` counts a module's copies over all replicas."""
    copies, rest = divmod((plan.dp or 1) * plan.tp, grid.dp * grid.tp)
    if rest:
        raise OptimusError(
            f"{option(name)}={plan} must fill whole stages under schedule='disttrain': make dp x tp a multiple of "
            f"{grid.dp * grid.tp}."
        )
    return copies * (plan.pp or 1)
