"""Each preset's placement of the layers on a grid."""

from collections.abc import Mapping, Sequence

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.grid import Grid
from optimus_lightning.plan.partition import partition
from optimus_lightning.plan.placement import LLM, Chunk, Placement, chunks_of
from optimus_lightning.plan.plan import Plan
from optimus_lightning.plan.workload import ModuleShape

Shapes = Mapping[str, ModuleShape]


def place(preset: str, grid: Grid, interleave: int, shapes: Shapes, plans: Mapping[str, Plan]) -> Placement:
    """``plans`` holds the LLM's plan, and those that the user gave for encoders."""
    positions = grid.pp * interleave
    given = {name: plan.layers for name, plan in plans.items() if plan.layers is not None}
    for name, counts in given.items():
        _check_counts(name, counts, shapes[name], positions)
    _check_encoder_plans(preset, grid, plans)
    if preset == "balanced":
        chunks = _balanced(shapes, given, positions)
    else:
        llm = given.get(LLM) or _cut_chain({LLM: shapes[LLM]}, positions)[LLM]
        position = 0 if preset == "first_stage" else None
        chunks = {name: (Chunk(0, len(shape.layers), position),) for name, shape in shapes.items()}
        chunks[LLM] = chunks_of(llm)
    empty = set(range(positions)) - {chunk.position for part in chunks.values() for chunk in part}
    if empty:
        raise OptimusError(
            f"llm={plans[LLM]} leaves position {min(empty)} without layers under schedule={preset!r}. "
            "Give it at least one in Plan(layers=)."
        )
    return Placement(grid, interleave, chunks)


def _option(name: str) -> str:
    return "llm" if name == LLM else f"encoders[{name!r}]"


def _check_counts(name: str, counts: Sequence[int], shape: ModuleShape, positions: int) -> None:
    subject = f"{_option(name)}=Plan(layers={counts})"
    if len(counts) != positions:
        raise OptimusError(f"{subject} has {len(counts)} entries, but pp x interleave makes {positions} positions.")
    if sum(counts) != len(shape.layers):
        hint = "" if len(shape.layers) > 1 or name == LLM else " (an Encoder without layers= counts as one)"
        raise OptimusError(f"{subject} adds up to {sum(counts)}, but there are {len(shape.layers)} layers{hint}.")
    if chunks_of(counts)[-1].start > shape.last_cut:
        raise OptimusError(
            f"{subject} cuts after layer {shape.last_cut}, but the model reads the output of that layer at its end. "
            f"Keep the last {len(shape.layers) - shape.last_cut} layers together."
        )


def _check_encoder_plans(preset: str, grid: Grid, plans: Mapping[str, Plan]) -> None:
    world = grid.pp * grid.dp
    for name, plan in plans.items():
        if name == LLM or plan == Plan():
            continue
        whole = plan.layers is None and plan.pp in (None, 1) and plan.dp in (None, world)
        if plan.interleave is not None or not (whole or plan == Plan(layers=plan.layers)):
            raise OptimusError(
                f"{_option(name)}={plan}: an encoder's own grid is not available yet. Leave encoders= out for a whole "
                "copy on every rank, or give only Plan(layers=) with schedule='balanced'."
            )
        if preset == "first_stage" or whole == (preset == "balanced"):
            meaning = "a whole copy on every rank" if whole else "a cut along the LLM's pipeline"
            raise OptimusError(
                f"schedule={preset!r} contradicts {_option(name)}={plan}, which asks for {meaning}. "
                f"Leave encoders= out, or use schedule={'optimus' if whole else 'balanced'!r}."
            )


def _balanced(shapes: Shapes, given: Mapping[str, Sequence[int]], positions: int) -> dict[str, tuple[Chunk, ...]]:
    """The encoders' layers and then the LLM's, as one chain."""
    encoders = {name: shape for name, shape in shapes.items() if name != LLM}
    if not given:
        counts = _cut_chain({**encoders, LLM: shapes[LLM]}, positions)
        return {name: chunks_of(counts[name]) for name in shapes}
    if LLM not in given:
        raise OptimusError("encoders=Plan(layers=) cuts only a part of the chain. Give llm=Plan(layers=) too.")
    chunks = {name: chunks_of(counts) for name, counts in given.items()}
    entry = chunks[LLM][0].position or 0
    rest = {name: shape for name, shape in encoders.items() if name not in given}
    if rest:
        # The encoders that have no cut of their own share the positions that the LLM leaves free.
        chunks |= {name: chunks_of(counts) for name, counts in _cut_chain(rest, max(1, entry)).items()}
    for name in encoders:
        if (chunks[name][-1].position or 0) > entry:
            raise OptimusError(
                f"{_option(name)}=Plan(layers={given[name]}) ends after the LLM starts, at position {entry}. "
                "Move the encoder's layers ahead of the LLM's."
            )
    return {name: chunks[name] for name in shapes}


def _cut_chain(chain: Shapes, positions: int) -> dict[str, Sequence[int]]:
    """Each module's layer count per position, for the modules in a row."""
    links = [
        (name, start, start + 1 if start < shape.last_cut else len(shape.layers))
        for name, shape in chain.items()
        for start in range(shape.last_cut + 1)
    ]
    if len(links) < positions:
        raise OptimusError(
            f"There are {len(links)} layers to spread over {positions} pipeline positions. "
            "Lower Plan(pp=) or Plan(interleave=)."
        )
    lengths = partition([sum(chain[name].work(start, stop)) for name, start, stop in links], positions)
    counts = {name: [0] * positions for name in chain}
    for (name, start, stop), position in zip(
        links, (position for position, length in enumerate(lengths) for _ in range(length)), strict=True
    ):
        counts[name][position] += stop - start
    return dict(counts)
