#!/bin/bash
# Train on one node under Slurm, and requeue until the run is done. With the environment active:
#   sbatch --ntasks=4 --gpus-per-node=4 jobs/slurm.sbatch --datadir DIR [key=value ...]
#SBATCH --job-name=mlip
#SBATCH --nodes=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, and so its run folder. --wait ends tasks that outlive a failed one.
# In some releases of Slurm, such as 22.05, srun does not inherit the job's --cpus-per-task.
trap : USR1  # the warning is for the tasks; scancel's TERM still ends this shell, so a cancelled job stays cancelled
srun --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    mlip train "run_dir=runs/$SLURM_JOB_ID" "$@"
status=$?
if [ "$status" -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
