#!/bin/bash
# sbatch slurm.sbatch [overrides]
# Five minutes before its time limit the job saves and requeues itself, and then continues in the same folder.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

PATH=$PWD/.venv/bin:$PATH
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" python train.py "$@"
status=$?
if ((status == 128 + $(kill -l USR1))); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
