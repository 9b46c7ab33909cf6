#!/bin/bash
# Evaluate a model, with the frames shared among the tasks.
#   sbatch --ntasks=4 jobs/evaluate.sbatch MODEL --datadir DIR --output OUT
#SBATCH --job-name=mlip-evaluate
#SBATCH --nodes=1
#SBATCH --time=00:30:00

srun --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    mlip evaluate "$@"
