"""The parallel sizes of the LLM and of each encoder, and which pairs of them are legal."""

from dataclasses import replace

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.workload import ModuleShape
from optimus_lightning.schedule.placement import LLM, Grid


def option(name: str) -> str:
    return "llm" if name == LLM else f"encoders[{name!r}]"


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def llm_grids(plan: Plan, world: int, shape: ModuleShape) -> list[Grid]:
    """The grids that the plan allows, the deepest first."""
    size, name = plan.stage_size, "ep" if plan.ep > 1 else "tp"
    if world % size:
        raise OptimusError(
            f"llm={plan} does not fit {world} devices: pp x {name} x dp must equal {world}. "
            f"Use a {name} from {divisors(world)}, or change Trainer(devices=)."
        )
    if plan.ep > 1 and shape.mixture is None:
        raise OptimusError(
            f"llm={plan}: the decoder has no fused experts of Transformers to divide, or its layers are compiled. "
            "Leave ep out."
        )
    if cause := shape.why_not_split(size):
        raise OptimusError(f"llm={plan}: {cause} Valid sizes: {name} in {legal_tp_sizes(shape, world)}.")
    if cause := shape.why_not_by_heads(plan.tp):
        raise OptimusError(f"llm={plan}: {cause} With ep={size} in place of tp, only the experts are divided.")
    stages = world // size
    fitting = [pp for pp in divisors(stages) if plan.pp in (None, pp) and plan.dp in (None, stages // pp)]
    if not fitting:
        raise OptimusError(
            f"llm={plan} does not fit {world} devices: pp x {f'{name} x ' * (size > 1)}dp must equal {world}. "
            f"Use a pp from {divisors(stages)}, or change Trainer(devices=)."
        )
    if plan.layers is not None:
        count = len(plan.layers)
        fitting = [pp for pp in fitting if count % pp == 0 and plan.rounds in (None, count // pp)]
        if not fitting:
            raise OptimusError(f"llm={plan}: layers= needs pp x interleave counts, and has {count}.")
        possible = fitting[-1:]
    else:
        possible = [pp for pp in fitting if pp * (plan.rounds or 1) <= len(shape.layers)] or fitting[:1]
    return [Grid(pp, stages // pp, size) for pp in reversed(possible)]


def with_stage_size(plan: Plan, size: int, mixture: bool) -> Plan:
    return replace(plan, tp=1, ep=size) if mixture else replace(plan, tp=size)


def legal_plans(grid: Grid, shape: ModuleShape) -> list[Plan]:
    """The grids that an encoder can have on the LLM's devices."""
    depths = [pp for pp in divisors(grid.pp) if pp <= len(shape.layers)]
    world = grid.replica_size * grid.dp
    return [Plan(pp=pp, tp=tp, dp=world // (pp * tp)) for pp in depths for tp in legal_tp_sizes(shape, grid.tp)]


def encoder_grid(name: str, plan: Plan, grid: Grid, shape: ModuleShape) -> Plan:
    """The legal plan that ``plan`` describes. What it leaves out is as shallow as it can be."""
    legal, depth = legal_plans(grid, shape), plan.pp
    for candidate in legal:
        same = depth in (None, candidate.pp) and plan.tp == candidate.tp and plan.dp in (None, candidate.dp)
        if same and plan.rounds in (None, 1):
            return candidate
    if grid.pp % (depth or 1) or grid.tp % plan.tp:
        cause = "its pp must divide the LLM's pp, and its tp the LLM's tp."
    elif (depth or 1) > len(shape.layers):
        cause = f"it can be cut into at most {len(shape.layers)} parts (an Encoder without layers= into one)."
    elif plan.rounds not in (None, 1):
        cause = "an encoder is not interleaved."
    else:
        cause = shape.why_not_split(plan.tp) or f"pp x tp x dp must equal {grid.replica_size * grid.dp}."
    llm, listed = Plan(pp=grid.pp, tp=grid.tp, dp=grid.dp), ", ".join(map(repr, legal))
    raise OptimusError(f"{option(name)}={plan} does not fit llm={llm}: {cause} Legal plans: {listed}.")


def legal_tp_sizes(shape: ModuleShape, devices: int) -> list[int]:
    """The tensor-parallel sizes that a module allows on so many devices, in rising order."""
    return [tp for tp in divisors(devices) if not shape.why_not_split(tp)]
