#!/bin/bash
# Train on Perlmutter's GPU nodes, one rank for each of a node's 4 GPUs. See slurm.sbatch for the requeue.
#   sbatch --account=PROJECT --nodes=2 jobs/perlmutter.sbatch --datadir DIR data.batch_size=64 [key=value ...]
#SBATCH --job-name=mlip
#SBATCH --constraint=gpu
#SBATCH --qos=regular
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append

# The cache and the run folder need file locks, which scratch has and the other file systems may not.
# To build the cache ahead on a login node, export the same path there.
export MLIP_CACHE_DIR="${MLIP_CACHE_DIR:-$SCRATCH/mlip/cache}"

# Between nodes, NCCL falls back to TCP unless it has NERSC's plugin for Slingshot, which the nccl modules bring.
# This one is for CUDA 13, like setup.sh's torch. Each sets NCCL_NET, so one that you loaded before sbatch stays.
if [ "$SLURM_JOB_NUM_NODES" -gt 1 ] && [ -z "$NCCL_NET" ] && ! module load nccl/2.29.2-cu13; then
    echo "error: cannot load NCCL's plugin; before sbatch, load the one for your torch's CUDA (module avail nccl)" >&2
    exit 2
fi

trap : USR1
srun --cpu-bind=cores --wait=120 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    mlip train "run_dir=$SCRATCH/mlip/runs/$SLURM_JOB_ID" "$@"
status=$?
if [ "$status" -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
