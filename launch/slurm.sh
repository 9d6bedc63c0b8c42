#!/usr/bin/env bash
# sbatch --nodes 4 --ntasks-per-node 8 --gpus-per-node 8 --cpus-per-task 8 --time 24:00:00 launch/slurm.sh run.yaml
# Ten minutes before the time limit, the run saves and the job goes back in the queue, until the run is finished.
# With INTERNVL_COMMAND=curate in the environment, it curates.
#SBATCH --job-name=internvl-train
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -uo pipefail

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
# From Slurm 22.05 on, srun may not inherit --cpus-per-task, and a rank and its workers would share one CPU.
[[ -z ${SLURM_CPUS_PER_TASK:-} ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK

out_of_time=
trap 'out_of_time=1; scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
# Slurm starts the ranks itself, so that no launcher ends them while they save.
srun --kill-on-bad-exit bash -c '
  export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID
  export LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_NNODES))
  exec python -m internvl_train "${INTERNVL_COMMAND:-train}" "$@"' rank "$@" &
wait $!
status=$?
[[ -n $out_of_time ]] || exit $status
wait $!  # The signal cut the first wait short.
status=$?
# Above 128, the signal ended ranks that had not started to train.
((status == 0 || status > 128)) || exit $status
scontrol requeue "$SLURM_JOB_ID"
