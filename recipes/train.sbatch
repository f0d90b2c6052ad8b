#!/bin/bash
# `optimus train` under SLURM, with one task for each device. Its arguments are overrides:
#
#     sbatch recipes/train.sbatch experiment=smolvlm_digits
#     sbatch --nodes=4 --ntasks-per-node=8 --gpus-per-node=8 recipes/train.sbatch strategy.llm.pp=4
#
#SBATCH --job-name=optimus
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# Ten minutes before the limit, the ranks finish their step, save and requeue the job.
#SBATCH --signal=SIGUSR1@600
#SBATCH --requeue
set -euo pipefail

export OMP_NUM_THREADS="${SLURM_CPUS_PER_TASK:-1}"

# The folder is named after the job, so a requeued job finds its last checkpoint.
srun --kill-on-bad-exit=1 optimus train \
    trainer.num_nodes="$SLURM_NNODES" \
    trainer.devices="$SLURM_NTASKS_PER_NODE" \
    hydra.run.dir="outputs/slurm-$SLURM_JOB_ID" \
    ckpt_path=last \
    "$@"
