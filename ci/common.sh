# shellcheck shell=bash
# What the longer suites share. It moves to the repository's root, and makes $work, which is removed at the end.

set -euo pipefail
cd "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/.."
export AWS_EC2_METADATA_DISABLED=true WANDB_MODE=offline
work="$(mktemp -d)"
chmod 755 "$work"
passed=0
failed=0
# A suite may define `clean_up` anew.
clean_up() { :; }
trap 'clean_up; chmod -R u+w "$work"; rm -rf "$work"' EXIT

# A short run of a small decoder that logs every step.
# shellcheck disable=SC2034
short_run=(--config=configs/shapes_decoder.textproto train.steps=12 log.every_steps=1 train.threads=1 grid.pictures=2
  validation.samples=16)

# check NAME COMMAND...: runs the command, which stops at its first error, and shows its output only if it fails.
check() {
  local name="$1" status
  shift
  set +e
  (
    set -e
    "$@"
  ) > "$work/check.log" 2>&1
  status=$?
  set -e
  if ((status == 0)); then
    passed=$((passed + 1))
    echo "ok      $name"
  else
    failed=$((failed + 1))
    tail -n 40 "$work/check.log"
    echo "FAILED  $name"
  fi
}

finish() {
  echo "$passed passed, $failed failed"
  ((failed == 0))
}

# Each step's number and loss, to the last digit.
losses() { sed -E 's/^\{"step":([0-9]+),.*"loss":([^,]+),.*/\1 \2/' "$1/metrics.jsonl"; }

# same_run DIR DIR: the same losses and the same last checkpoint, bit for bit, however many ranks wrote it.
same_run() {
  [[ -s "$1/metrics.jsonl" ]]
  diff <(losses "$1") <(losses "$2")
  tools/python ci/same_state.py "$1" "$2"
}

# Installs Debian packages that are missing, without starting their services.
need_debian() {
  dpkg --status "$@" > /dev/null 2>&1 && return
  if ((EUID != 0)); then
    echo "This needs root, and Debian's $*." >&2
    exit 2
  fi
  apt-get update -qq
  RUNLEVEL=1 DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@" > /dev/null
}

# Puts `apptainer` on PATH, and converts the image that is named, or the one in bazel-bin, to $work/dalle2.sif.
# shellcheck disable=SC2120
make_sif() {
  PATH="$PATH:$(tools/conda_env apptainer)/bin"
  export APPTAINER_CACHEDIR="$work/apptainer" APPTAINER_CONFIGDIR="$work/apptainer"
  apptainer --silent build --mksquashfs-args '-noI -noD -noF' "$work/dalle2.sif" "oci-archive:${1:-bazel-bin/containers/image.tar}"
}
