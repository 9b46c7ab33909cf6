#!/bin/bash
# A learning-rate sweep as a job array: each task is a run of its own that resumes by itself.
#   sbatch jobs/sweep.sbatch --datadir DIR [key=value ...]
#SBATCH --job-name=mlip-sweep
#SBATCH --array=0-3
#SBATCH --ntasks=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

rates=(0.002 0.004 0.008 0.016)
rate=${rates[$SLURM_ARRAY_TASK_ID]}
trap : USR1
srun --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    mlip train "run_dir=runs/$SLURM_ARRAY_JOB_ID/lr-$rate" "optimizer.lr=$rate" "$@"
status=$?
if [ "$status" -eq 75 ]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"; fi
exit "$status"
