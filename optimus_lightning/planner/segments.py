"""DIP's partitioning: each module gets whole laps of the pipeline, as many as make them about equally long."""

from collections.abc import Mapping

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.workload import ModuleShape, in_turn
from optimus_lightning.planner.degrees import option

_MOST = 4  # more segments than this cost more in transfers than they gain


def segments(stages: int, shapes: Mapping[str, ModuleShape], plans: Mapping[str, Plan]) -> dict[str, int]:
    """By module, in the order that they run."""
    work = {name: sum(shape.work(0, None)) for name, shape in shapes.items()}
    least, found = min(filter(None, work.values()), default=1.0), {}
    for name in in_turn(shapes):
        plan = plans.get(name, Plan())
        if plan.v_shape or len(plan.layers or ()) % stages:
            raise OptimusError(
                f"schedule='dip' gives each module whole laps down the {stages} stages, which contradicts "
                f"{option(name)}={plan}. Leave v_shape= out, and give layers= a multiple of {stages} entries."
            )
        most = min(_MOST, (shapes[name].last_cut + 1) // stages) if stages > 1 else 1
        found[name] = len(plan.layers or ()) // stages or plan.interleave or max(1, int(min(most, work[name] / least)))
    return found
