#!/bin/bash
# Submit from the folder that holds train.py, which should save on SIGTERM and resume by itself:
#   sbatch slurm.sbatch
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --propagate=NONE
#SBATCH --requeue
#SBATCH --open-mode=append
# Five minutes before the time limit, `run` is told, and asks the ranks to stop.
#SBATCH --signal=URG@300
set -uo pipefail

attempt=${SLURM_RESTART_COUNT:-0}
most_attempts=20  # Those that reach the time limit count too.
run_dir=trainwright-runs/$SLURM_JOB_ID-$attempt

# Both commands take the nodes, the ranks and the rendezvous from Slurm's variables.
# An error from the first attempt's probe ends the job here, in its first minutes.
[ "$attempt" -gt 0 ] || srun trainwright check --probe || exit
srun trainwright run --run-dir "$run_dir" --grace 240 --stall-kill 1800 train.py && exit
status=$?

# The report says whether the cause may pass, and which nodes are at fault. A node that dies takes
# this script or its report with it, and Slurm then requeues the job by itself.
avoid=$(python3 -c '
import json, sys
retry = json.load(open(sys.argv[1]))["retry"]
print(",".join(retry["avoid"]))
sys.exit(not retry["may_pass"])' "$run_dir/report.json") || exit $status
if [ $((attempt + 1)) -ge $most_attempts ]; then
    echo "not requeued: that was attempt $most_attempts" >&2
    exit $status
fi

trap '' TERM  # Requeueing ends this script, and only a waiting job can be changed.
earlier=$(squeue --noheader --job "$SLURM_JOB_ID" --format %x)
scontrol requeuehold "$SLURM_JOB_ID"
[ -z "$avoid" ] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="${earlier:+$earlier,}$avoid"
scontrol release "$SLURM_JOB_ID"
