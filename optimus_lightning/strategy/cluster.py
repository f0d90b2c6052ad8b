"""Checks the Trainer's settings against the launcher's, before any rank waits for another."""

import os
import shutil

from lightning.pytorch.plugins import ClusterEnvironment
from lightning.pytorch.strategies import ParallelStrategy

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import Plan
from optimus_lightning.strategy.packages import KubeflowEnvironments, LightningEnvironments, SLURMEnvironments


def check_launch(strategy: ParallelStrategy, plan: Plan | None = None) -> None:
    """Left alone, each of these mistakes would wait for ranks that never come, or train on a part of the data."""
    environment = strategy.cluster_environment
    assert environment is not None
    devices, nodes = len(strategy.parallel_devices or ()), getattr(strategy, "num_nodes", 1)
    if isinstance(environment, LightningEnvironments):
        _check_own_launcher(environment, nodes)
        if nodes == 1 and environment.creates_processes_externally:
            return  # The ranks have been started and are about to meet. Set-up refuses a plan on all together.
    else:
        _check_world(environment, devices, nodes)
    world = devices * nodes
    if plan is not None:
        given = (plan.pp or 1) * (plan.dp or 1) * plan.stage_size
        if world % given or (plan.pp and plan.dp and given != world):
            raise OptimusError(
                f"llm={plan} does not fit {world} devices (devices={devices} x num_nodes={nodes}): it needs "
                f"{'' if plan.pp and plan.dp else 'a multiple of '}{given}. Change the plan, devices or num_nodes."
            )


def in_batch_script() -> bool:
    """Whether this is the script of a SLURM job, which sees the tasks' variables but is none of the tasks."""
    return "SLURM_NTASKS" in os.environ and "SLURM_STEP_ID" not in os.environ and shutil.which("srun") is not None


def _check_world(environment: ClusterEnvironment, devices: int, nodes: int) -> None:
    try:
        environment.validate_settings(num_devices=devices, num_nodes=nodes)
    except ValueError as error:
        raise OptimusError(str(error)) from None
    world, asked = environment.world_size(), f"devices={devices} and num_nodes={nodes}"
    if isinstance(environment, KubeflowEnvironments):
        if (devices, nodes) != (1, world):
            raise OptimusError(
                f"Kubeflow started WORLD_SIZE={world} pods of one rank each, but the Trainer has {asked}. Set "
                f"devices=1 and num_nodes={world}, or run torchrun in each pod and remove KubeflowEnvironment."
            )
    elif isinstance(environment, SLURMEnvironments):
        if world != devices * nodes:
            cause = f"SLURM has --ntasks={world}, but {asked} need {devices * nodes} tasks."
            raise OptimusError(f"{cause} Set --ntasks-per-node={devices} and --nodes={nodes}, or change the Trainer.")
        if world > 1 and in_batch_script():
            raise OptimusError(f"SLURM reserved {world} tasks, but only 1 process runs. Put srun before the command.")


def _check_own_launcher(environment: ClusterEnvironment, nodes: int) -> None:
    node = environment.node_rank()
    if not 0 <= node < nodes:
        raise OptimusError(f"NODE_RANK={node} is not one of num_nodes={nodes} nodes, which are numbered from 0.")
    if nodes == 1:
        return
    if int(os.environ.get("RANK", 0)) > 0 and node == 0 and environment.local_rank() == 0:
        raise OptimusError(
            f"RANK={os.environ['RANK']} is set, but Lightning takes this process for rank 0. Under Kubeflow, pass "
            "plugins=[KubeflowEnvironment()] to the Trainer (trainer=kubeflow in optimus train). Else set NODE_RANK."
        )
    if "MASTER_PORT" not in os.environ:
        raise OptimusError(
            f"num_nodes={nodes} needs MASTER_ADDR, MASTER_PORT and NODE_RANK on every node, or a launcher such as "
            "torchrun or srun."
        )
