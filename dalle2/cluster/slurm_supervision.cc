#include "dalle2/cluster/slurm_supervision.h"

namespace dalle2 {
namespace {

constexpr std::string_view kScript = R"sh(
allocated=${SLURM_JOB_NUM_NODES:-$((nodes + spare_nodes))}
bad=()       # The nodes that failed `doctor`, or have a wrong device.
placement=() # Options of srun, if the ranks do not take all of the job's nodes.
start=       # The name of one life of the ranks. Their fault is faults/$start.json.
step=        # The process of srun.
deputy=      # That of the step which watches this host.
# This file names the start and the batch host. It outlives the script only if that host is lost.
marker=$output_dir/.slurm-$SLURM_JOB_ID.start

# Slurm sends USR1 to this shell alone, shortly before the time limit. On TERM, from scancel or preemption, the ranks get
# their own signal, and this shell only has to wait while they save.
time_is_up=
trap 'time_is_up=yes; kill -USR1 "$step" 2> /dev/null' USR1
trap remove_marker TERM EXIT
# `scancel --batch --signal=USR2 JOB` ends the job for good, and lets the save take as long as it needs.
stopped=
trap 'stopped=yes; kill -USR1 "$step" 2> /dev/null' USR2

# A batch host that was frozen may wake up after Slurm has requeued the job.
is_replaced() { [[ -n $start && -s $marker && $(< "$marker") != "$start "* ]]; }
remove_marker() { is_replaced || rm -f "$marker"; }

# A job that was cancelled is no longer RUNNING, and stays cancelled.
may_go_on() {
  [[ -z $stopped ]] || return
  local state
  for _ in {1..30}; do
    state=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) && break
    sleep 10 # The controller is busy.
  done
  [[ $state == RUNNING ]] && ! is_replaced
}

with_commas() {
  local IFS=,
  echo "$*"
}

# has_in_record NAME: whether the run, or a stage of its recipe, has faults/NAME.
has_in_record() {
  local folder
  for folder in "$output_dir" "$output_dir"/*; do
    [[ -e $folder/faults/$1 ]] && return
  done
  return 1
}

# settle FLAG...: records the fault of $start, and prints the number of the restart. It fails if the job gives up.
settle() { restarts --settle="$start" --max_restarts="$max_restarts" ${stage:+--stage="$stage"} "$@"; }

good_nodes() {
  local node
  for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
    [[ " ${bad[*]} " == *" $node "* ]] || echo "$node"
  done
}

# Such a node passes `doctor`, so only the record tells it from the others.
leave_out_wrong_nodes() {
  has_in_record . || return 0
  local node
  for node in $(restarts --wrong_nodes); do
    if good_nodes | grep -qxF -e "$node"; then
      echo "Leaving out $node, where a device has computed wrong results."
      bad+=("$node")
    fi
  done
}

# Runs `doctor` on all good nodes at once, and puts those that fail or do not answer into `lost`. If all of them fail,
# the cause is something that they share, such as the file system. It then sets `all_fail`, and leaves out none.
examine_nodes() {
  lost=()
  all_fail=
  local node report examined
  examined=$(good_nodes | wc -l)
  # They write to one pipe, each in one piece. Unlike `wait`, reading it to its end is not cut short by a signal.
  report=$(
    for node in $(good_nodes); do
      {
        # Each node meets only itself.
        unset MASTER_ADDR
        output=$(doctor --nodelist="$node" --nodes=1 --ntasks="$ranks_per_node" 2>&1) ||
          echo "$node $(grep -m 1 -e FAILED -e error <<< "$output" | cut -c -500)"
      } &
    done
  )
  if (($(grep -c . <<< "$report") == examined && (examined > 1 || status == 2))); then
    echo "No node passed doctor. The first was $(head -n 1 <<< "$report")"
    all_fail=yes
    return
  fi
  while read -r node report; do
    [[ -n $node ]] || continue
    echo "Leaving out $node, which did not pass doctor. ${report:-It did not answer in time.}"
    lost+=("$node")
  done <<< "$report"
  bad+=("${lost[@]}")
}

# Sets `count`, `chosen` and `placement`. It fails if too few nodes are good.
choose_nodes() {
  count=$((allocated - spare_nodes > nodes ? allocated - spare_nodes : nodes))
  ((count <= allocated - ${#bad[@]})) || count=$((allocated - ${#bad[@]}))
  while [[ " $unfit_counts " == *" $count "* ]]; do count=$((count - 1)); done
  ((count >= min_nodes)) || return
  chosen=$SLURM_JOB_NODELIST
  ((count < allocated)) || return 0
  chosen=$(good_nodes | head -n "$count" | paste -s -d ,)
  placement=(--nodelist="$chosen" --nodes="$count" --ntasks=$((count * ranks_per_node)))
}

# With --no-kill, a job that loses its batch host keeps its other nodes, and nothing runs on them. So one of them runs
# this, with the name of that host.
requeue_once_lost() {
  local list
  while sleep 15; do
    list=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%N) && list=$(scontrol show hostnames "$list") || continue
    [[ -z $list ]] || grep -qxF -e "$1" <<< "$list" || break
  done
  scontrol requeue "$SLURM_JOB_ID" || scancel "$SLURM_JOB_ID"
}

# The first other good node has ranks, unless this one has them all. So its loss leads to a new start, and a new deputy.
replace_deputy() {
  [[ -z $deputy ]] || kill -KILL "$deputy"
  deputy=
  local node
  node=$(good_nodes | grep -vxF -m 1 -e "$SLURMD_NODENAME") || return
  SLURM_OVERLAP=1 srun --job-name=deputy --nodelist="$node" --nodes=1 --ntasks=1 --ntasks-per-node=1 --gres=none \
    --input=none --output=none --error=none bash -c "$(declare -f requeue_once_lost); requeue_once_lost \"\$1\"" \
    deputy "$SLURMD_NODENAME" &
  deputy=$!
  disown "$deputy"
}

# Sets `status` to that of srun, which is the highest of its tasks.
run_ranks() {
  start=$(date -u +%Y%m%dT%H%M%SZ)-$SLURM_JOB_ID-$RANDOM
  ((max_restarts == 0)) || echo "$start $SLURMD_NODENAME" > "$marker"
  DALLE2_START=$start train "${placement[@]}" &
  step=$!
  [[ -z $time_is_up$stopped ]] || kill -USR1 "$step"
  local polls=0 polls_since_fault=0
  # `wait` would end at each signal, and can lose one.
  while kill -0 "$step"; do
    sleep 0.2
    polls=$((polls + 1))
    ((polls != 10 || max_restarts == 0)) || replace_deputy
    if ((polls_since_fault > 0)) || { ((polls % 10 == 0)) && has_in_record "$start.json"; }; then
      polls_since_fault=$((polls_since_fault + 1))
    fi
    # srun would wait long for a frozen node. The living ranks have 15 seconds to end, and srun 3 more to kill them.
    ((polls_since_fault != 75)) || kill -TERM "$step"
    ((polls_since_fault != 90)) || kill -KILL "$step"
  done 2> /dev/null
  wait "$step"
  status=$?
  step=
}

requeue() {
  local excluded=
  if ((${#bad[@]} > 0)); then
    excluded=$(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%x)
    excluded=${excluded#'(null)'}
    excluded=$(with_commas ${excluded:+"$excluded"} "${bad[@]}")
  fi
  remove_marker
  trap '' TERM # Requeueing sends it to all processes of this script.
  if ! scontrol requeue "$SLURM_JOB_ID"; then
    sbatch ${excluded:+--exclude="$excluded"} "$0" # This site does not requeue.
    exit
  fi
  # Without a StartTime the job waits two minutes.
  scontrol update JobId="$SLURM_JOB_ID" ${excluded:+ExcNodeList="$excluded"} StartTime=now && exit
  # Slurm 22.05 with no accounting database refuses any change to a job that has lost a node.
  [[ -z $excluded ]] || { sbatch --exclude="$excluded" "$0" && scancel "$SLURM_JOB_ID"; }
  exit
}

# The job has been requeued because it lost its batch host.
if [[ -s $marker ]]; then
  read -r start host < "$marker"
  settle --message="The job's script was killed, or its node was lost." --lost_nodes="${host:-the batch host}" \
    --action="Requeued." > /dev/null || exit 1
fi

leave_out_wrong_nodes
if ! choose_nodes; then
  ((${#bad[@]} == 0)) || requeue
  echo "The job has $allocated nodes, which is too few for this script. Run \`dalle2 launch\` with that many."
  exit 2
fi

while [[ -z $time_is_up$stopped ]]; do
  run_ranks
  # 75 means "saved, run me again", and 2 is bad input.
  if ((status == 75)) && may_go_on; then
    echo "Saved. Going back into the queue."
    requeue
  fi
  ((status != 0 && status != 75 && max_restarts > 0)) && may_go_on || exit "$status"
  export SLURM_OVERLAP=1 # Slurm counts a step as running until its frozen node is down.
  # The ranks refuse a node that has lost a GPU or its driver as they refuse bad input. Only `doctor` tells which it was.
  if ((status == 2)); then
    examine_nodes
    ((${#lost[@]} > 0)) || exit 2
  fi

  restart=$(settle --message="The ranks ended with status $status.") || exit "$status"
  was_short=$((count < nodes))
  ((status == 2)) || examine_nodes
  leave_out_wrong_nodes
  may_go_on || exit "$status"
  # The faults may come from the lack of nodes, such as too little memory. So the last restart has them all.
  if choose_nodes && [[ -z $time_is_up$all_fail ]] && ! ((was_short && restart == max_restarts)); then
    action="Restarted on $count of $allocated nodes: $chosen."
  else
    action="Requeued${bad[*]:+ without ${bad[*]}}."
  fi
  lost_nodes=$(with_commas "${lost[@]}")
  settle --action="$action" ${lost_nodes:+--lost_nodes="$lost_nodes"} > /dev/null
  echo "$action This is restart $restart of $max_restarts."
  [[ $action == Restarted* ]] || requeue
done

# A signal came while no ranks were running.
may_go_on && requeue
exit 75
)sh";

}  // namespace

std::string_view SlurmSupervision() { return kScript; }

}  // namespace dalle2
