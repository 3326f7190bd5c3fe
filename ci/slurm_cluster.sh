# shellcheck shell=bash
# A real Slurm on loopback, for a suite that has sourced common.sh and runs in a network namespace of its own.
# Each node is a PID namespace, so all that runs on it can be killed or frozen at once.
# shellcheck disable=SC2154

daemons=()
start() {
  "$@" >> "$work/daemons.log" 2>&1 &
  daemons+=($!)
}

# within SECONDS COMMAND...: until the command succeeds.
within() {
  local deadline=$((SECONDS + $1))
  until "${@:2}"; do
    ((SECONDS < deadline)) || { echo "Gave up on: ${*:2}" && squeue && return 1; }
    sleep 0.2
  done
}
queue_is_empty() { [[ -z "$(squeue --noheader)" ]]; }
nodes_are_idle() { [[ "$(sinfo --noheader --Node --format=%t 2> /dev/null | grep -cx idle)" == "$1" ]]; }
has_logged() { [[ -f "$1/metrics.jsonl" ]] && (($(wc -l < "$1/metrics.jsonl") >= $2)); }

# start_host NAME COMMAND...: runs the command in a new PID namespace. Its output goes to $work/NAME.log.
start_host() {
  unshare --pid --fork --mount-proc --kill-child bash -c '"$@"; exit' host "${@:2}" >> "$work/$1.log" 2>&1 &
  echo $! > "$work/$1.host"
}

# signal_host SIGNAL NAME: to all of the host's processes.
signal_host() {
  local first
  first="$(pgrep --parent "$(< "$work/$2.host")")" || return
  # The kernel kills all others with the first.
  if [[ "$1" == KILL ]]; then
    kill -KILL "$first"
    rm "$work/$2.host"
  else
    pgrep --ns "$first" --nslist pid | xargs kill "-$1" 2> /dev/null || true
  fi
}

kill_hosts() {
  local file
  for file in "$work"/$1.host; do
    [[ ! -f "$file" ]] || signal_host KILL "$(basename "$file" .host)" || rm -f "$file"
  done
}

start_node() {
  rm -rf "$work/spool-$1"
  mkdir "$work/spool-$1"
  start_host "$1" /usr/sbin/slurmd -D -N "$1"
}

clean_up() {
  scancel --user=root || true
  within 30 queue_is_empty || true
  kill_hosts '*'
  kill "${daemons[@]}"
  wait
}

# start_slurm COUNT: with the nodes n1 to nCOUNT.
start_slurm() {
  # Slurm resolves no name unless some interface besides loopback has an address.
  ip link set lo up
  ip link add near type veth peer name far
  ip address add 10.0.0.1/24 dev near
  ip link set near up
  ip link set far up

  export SLURM_CONF="$work/slurm.conf" MASTER_ADDR=127.0.0.1
  # A silent node is down after SlurmdTimeout, and a job that Slurm requeues waits for cred_expire. Both are minutes by
  # default.
  cat > "$SLURM_CONF" << EOF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=20
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdTimeout=${slurmd_timeout:-300}
ReturnToService=2
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd-%n.pid
$(seq --format="NodeName=n%g" "$1" | awk '{ print $0, "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 Port=" 16820 + NR }')
PartitionName=all Nodes=n[1-$1] Default=YES State=UP
EOF
  mkdir "$work/state"

  /usr/sbin/mungekey --create --keyfile="$work/munge.key"
  start /usr/sbin/munged --foreground --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
    --pid-file="$work/munge.pid" --seed-file="$work/munge.seed"
  within 10 test -S "$work/munge.socket"
  start /usr/sbin/slurmctld -D
  local number
  for number in $(seq "$1"); do start_node "n$number"; done
  within 60 nodes_are_idle "$1"
}
