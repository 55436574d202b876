#!/usr/bin/env bash
# Run one distbp command on a Ray cluster made of the job's nodes:
#
#     sbatch cluster_configs/slurm.sh solve /shared/store --out /shared/result
#
# distbp must be on the PATH of every node, and the nodes on a private network.
#SBATCH --job-name=distbp
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
set -euo pipefail

# A token for this job alone. It travels in the environment, never on a command line.
RAY_AUTH_TOKEN=$(python3 -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk '{print $1; exit}')
address=$head:$((20000 + SLURM_JOB_ID % 10000))

srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" ray start --head --block \
    --node-ip-address="$head" --port="${address#*:}" --include-dashboard=false &
for _ in {1..60}; do ray health-check --address="$address" 2>/dev/null && break || sleep 2; done
for node in "${nodes[@]:1}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --block --address="$address" &
done

RAY_ADDRESS=$address python3 - "${#nodes[@]}" <<'PYTHON'
import sys, time, ray

ray.init()
for _ in range(300):
    if len(ray.nodes()) >= int(sys.argv[1]):
        break
    time.sleep(1)
PYTHON
RAY_ADDRESS=$address distbp "$@" # Slurm ends the Ray processes with the job
