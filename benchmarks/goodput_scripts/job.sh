#!/usr/bin/env bash
# The batch script of goodput.py: two nodes train, and the others are spares. Its arguments are those of train.py.
export TMPDIR=$LOCAL_DIR
trap 'touch "ended.$SLURM_JOB_ID"' EXIT
touch "lost.$SLURM_JOB_ID"
first=$(hostname)
each_node=(srun --ntasks-per-node=1 --no-kill --kill-on-bad-exit=0 --wait=0)
elastic=(--nnodes 2 --nproc-per-node 1 --max-restarts 1000 --monitor-interval 0.1
  --rdzv-backend c10d --rdzv-endpoint "$first:29400" --rdzv-id "$SLURM_JOB_ID")

# torchrun leaves it to a job manager to replace a lost node. This one is ideal: goodput.py tells it of a loss at once.
# Spare agents cannot wait in the rendezvous instead. Two that stay on its wait list restart the others without end.
when_needed() {
  until (($(wc -l <"lost.$SLURM_JOB_ID") + 2 > SLURM_NODEID)); do sleep 0.5; done
  exec "$@"
}
export -f when_needed
managed=("${each_node[@]}" bash -c 'when_needed "$@"' -)

case $1 in
  nodewise)
    NODEWISE_LOST_AFTER=$LIMIT nodewise run --restarts 1000 --spares $((SLURM_JOB_NUM_NODES - 2)) \
      --stall-after "$LIMIT" train.py "$@"
    ;;
  torchrun)
    # With the shared store, restarted ranks can read the addresses of an earlier attempt.
    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "${managed[@]}" torchrun "${elastic[@]}" \
      --rdzv-conf "keep_alive_interval=1,keep_alive_max_attempt=$LIMIT" train.py "$@"
    ;;
  ft_launcher)
    "${managed[@]}" python limited_ft_launcher.py "${elastic[@]}" --ft-rank-heartbeat-timeout "$LIMIT" \
      --ft-initial-rank-heartbeat-timeout 60 --ft-workload-check-interval 0.25 --ft-enable-nic-monitor false \
      train.py "$@"
    ;;
  torchft*)
    [[ $1 == torchft-eager ]] && join=1 || join=$LIMIT
    torchft_lighthouse --bind "$(hostname -i):29510" --min_replicas 2 --quorum_tick_ms 100 \
      --join_timeout_ms $((1000 * join)) --heartbeat_timeout_ms $((1000 * LIMIT)) 2>lighthouse &
    TORCHFT_LIGHTHOUSE=http://$first:29510 "${each_node[@]}" bash -c 'exec torchrun --master-addr "$(hostname)" \
      --master-port 29501 --nnodes 1 --nproc-per-node 1 --max-restarts 1000 train.py "$@"' - "$@"
    ;;
esac
