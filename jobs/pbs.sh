#!/bin/bash
# Train under PBS with the mpiexec of MPICH or PALS. -V passes on the active environment, and MLIP_CACHE_DIR with it.
#   qsub -v DATADIR=DIR,RUN_DIR=runs/NAME jobs/pbs.sh
# ALCF also demands a project, a queue that fits, and the file systems that the job uses, which other sites refuse:
#   qsub -A PROJECT -q QUEUE -l select=2:system=polaris -l filesystems=home:eagle -v DATADIR=DIR,RUN_DIR=DIR jobs/pbs.sh
# PBS gives no early warning: a job that hits its limit resumes from its last checkpoint when you submit it again.
#PBS -N mlip
#PBS -l select=2:ngpus=4
#PBS -l place=scatter
#PBS -l walltime=04:00:00
#PBS -j oe
#PBS -V

cd "$PBS_O_WORKDIR" || exit 1
ranks_per_node=4
cores_per_rank=8  # on Polaris, one NUMA domain
nodes=$(sort -u "$PBS_NODEFILE" | wc -l)

# Each rank gets cores of its own, and as many threads. MPICH's mpiexec does not know these flags.
binding=()
if [[ $(command -v mpiexec) == */pals/* ]]; then
    binding=("--depth=$cores_per_rank" --cpu-bind depth --env "OMP_NUM_THREADS=$cores_per_rank")
fi
mpiexec -n $((nodes * ranks_per_node)) -ppn "$ranks_per_node" "${binding[@]}" \
    mlip train --datadir "${DATADIR:?}" "run_dir=${RUN_DIR:?}" data.batch_size=64
