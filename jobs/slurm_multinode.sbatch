#!/bin/bash
# Train on many nodes, sharded within each node and replicated across them. See slurm.sbatch for the requeue.
#   sbatch --nodes=8 jobs/slurm_multinode.sbatch --datadir DIR data.batch_size=256 [key=value ...]
#SBATCH --job-name=mlip
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

trap : USR1
srun --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    mlip train "run_dir=runs/$SLURM_JOB_ID" parallel=fsdp2 parallel.sharding=hybrid "$@"
status=$?
if [ "$status" -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
