"""Set the planner's simulation beside the figures of the Optimus and DIP papers. Everything here is simulated.

    python recipes/papers.py          # the settings of Optimus and DistTrain
    python recipes/papers.py --dip    # those of DIP, with its ablation
    python recipes/papers.py --fit    # the two constants in conf/cluster/optimus_paper.yaml

Only the two baselines on 1,536 GPUs take part in the fit. Our embedding and head are on every rank, where the papers
have them on the first and last stage.
"""

import argparse
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from math import inf

from hydra import compose, initialize_config_dir
from scipy.optimize import least_squares

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.plan import search
from optimus_lightning.cli.subject import build_job
from optimus_lightning.planner.choice import Choice
from optimus_lightning.planner.cuts import place
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.trial import play
from optimus_lightning.schedule.graph import Graph, Schedule
from optimus_lightning.schedule.placement import LLM
from optimus_lightning.schedule.policies.one_f_one_b import chained
from optimus_lightning.schedule.presets.dip import interleave, segments_of
from optimus_lightning.schedule.search import search as tree_search
from optimus_lightning.schedule.simulator import Simulation

# Seconds a step under Megatron-LM, the balanced baseline and Optimus.
STRONG = {1536: (10.65, 10.43, 9.80), 2048: (8.26, 8.06, 7.29), 3072: (5.91, 5.87, 4.87)}
BASELINES = ("first_stage", "balanced")
OTHERS = [f"optimus_weak_{count}" for count in (64, 128, 256, 512)]
OTHERS += [f"optimus_dual_{pair}" for pair in ("11b_5b", "22b_5b", "22b_11b")]
DIP = [f"dip_{setup}" for setup in ("vlm_s", "vlm_m", "vlm_l", "t2v_s", "t2v_l")]
DIP_STEPS, DIP_TRIES = 2, 20  # the steps that are simulated, and the rankings that the search tries for each


def seconds(experiment: str, schedules: tuple[str, ...], *overrides: str) -> list[float]:
    """Each schedule's step, which is infinite if none of its plans fits."""
    cfg = compose("plan", [f"experiment={experiment}", f"schedules=[{','.join(schedules)}]", *overrides])
    found = search(cfg, build_job(cfg)[0]).step_seconds()
    return [found.get(name, inf) for name in schedules]


def fit() -> None:
    def misses(values: list[float]) -> list[float]:
        overrides = f"cluster.efficiency={values[0]}", f"cluster.message_microseconds={values[1] * 1e4}"
        ours = seconds("optimus_1536", BASELINES, *overrides)
        return [mine / theirs - 1 for mine, theirs in zip(ours, STRONG[1536], strict=False)]

    best = least_squares(misses, [0.55, 0.1], bounds=([0.1, 0], [1, 10]), diff_step=1e-3, max_nfev=12)
    print(f"efficiency: {best.x[0]:.3f}\nmessage_microseconds: {best.x[1] * 1e4:.0f}\nmisses: {best.fun}")


def tables() -> None:
    for count, paper in STRONG.items():
        *ours, auto = seconds(f"optimus_{count}", (*BASELINES, "optimus", "auto"))
        times = (f"{mine:.2f} s ({mine / theirs - 1:+.1%})" for mine, theirs in zip(ours, paper, strict=True))
        gains = (f"{ours[index] / ours[2]:.2f}x (paper {paper[index] / paper[2]:.2f}x)" for index in (0, 1))
        print(f"{count} GPUs", *times, *gains, f"auto {auto:.2f} s", sep=" | ", flush=True)
    for experiments, preset in ((OTHERS, "optimus"), (["disttrain_72b"], "disttrain")):
        for experiment in experiments:
            names = (*BASELINES, preset, "auto")
            found = {name: own for name, own in zip(names, seconds(experiment, names), strict=True) if own < inf}
            (baseline, first), *rest = found.items()
            gains = (f"{name} {first / own:.2f}x" for name, own in rest)
            misfits = (f"{name} does not fit" for name in names if name not in found)
            print(experiment, f"{baseline} {first:.2f} s", *gains, *misfits, sep=" | ", flush=True)


def dip_ablation(experiment: str) -> dict[str, float]:
    """Seconds a step under DIP's baselines, and with one more part of its method at a time."""
    cfg = compose("plan", [f"experiment={experiment}", "schedules=[dip,phases,auto]"])
    job = replace(build_job(cfg)[0], most_steps=DIP_STEPS)
    trials = {row.schedule: row.trial for row in reversed(search(cfg, job).rows)}
    dip, grid = trials["dip"], trials["dip"].choice.placement.grid
    # Without the data's sizes, a layer's work is in proportion to its parameters.
    cuts = (place("balanced", grid, rounds, job.shapes, {LLM: Plan()}) for rounds in (2, 4))
    megatron = min(play(job, Choice(placement, "balanced"), 1).seconds for placement in cuts)

    def under(schedules: Callable[[Graph], Iterable[Schedule]]) -> float:
        graphs = (simulation.graph for simulation in dip.simulations)
        best = [min((Simulation(g, one) for one in schedules(g)), key=lambda s: s.seconds) for g in graphs]
        return replace(dip, simulations=best).seconds

    def searched(graph: Graph) -> list[Schedule]:
        *_, (_, ranking) = islice(tree_search(graph, seed=0), DIP_TRIES)
        return [interleave(graph, ranking)]

    return {
        "Megatron-LM": megatron,
        "segments": under(chained),
        "interleaving": under(lambda graph: [interleave(graph, sorted(set(segments_of(graph))))]),
        "search": under(searched),
        "memory options": play(replace(job, recompute=False), dip.choice, 1, may_recompute=True).seconds,
        **{name: trials[name].seconds for name in ("phases", "auto") if name in trials},
    }


def dip_table() -> None:
    for experiment in DIP:
        (baseline, first), *rest = dip_ablation(experiment).items()
        gains = (f"{name} {first / own:.2f}x" for name, own in rest)
        print(experiment, f"{baseline} {first:.2f} s", *gains, sep=" | ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dip", action="store_const", const=dip_table, default=tables, dest="job")
    parser.add_argument("--fit", action="store_const", const=fit, dest="job")
    with initialize_config_dir(CONF_DIR, version_base="1.3"):
        parser.parse_args().job()
