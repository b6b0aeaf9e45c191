#!/bin/bash
# One task for each GPU. Submit it as: sbatch slurm.sbatch python train.py
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8

# On a shared file system, so that the tasks find each other even before they form a group.
export RANKSCOPE_DIR=$PWD/rankscope-runs/$SLURM_JOB_ID
MASTER_ADDR=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}
export MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

# From Slurm 22.05, srun does not inherit the CPU count, and would give each task a single CPU.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit rankscope exec "$@"
status=$?
rankscope report "$RANKSCOPE_DIR"
exit $status
