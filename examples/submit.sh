# shellcheck shell=bash
# Sourced by the cluster recipes: `submit CONFIG OUT [key=value ...]` trains as a Ray job.
#
# The job goes to the cluster that RAY_API_SERVER_ADDRESS or RAY_ADDRESS names, with the runtime
# environment in RUNTIME_ENV_JSON. With neither, it gets a Ray of its own on this machine.

submit() {
  local config=$1 out=$2 stamp
  shift 2
  stamp=$(date +%Y%m%d-%H%M%S)
  mkdir -p "$out.logs"
  trap stop_what_we_started EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM
  [[ -n ${RAY_API_SERVER_ADDRESS:-${RAY_ADDRESS:-}} ]] || start_ray "$out.logs/$stamp.ray.log"

  job=agentsdk-$stamp-$$
  # In the background, since the shell takes a signal only between foreground commands.
  ray_job submit --submission-id "$job" --runtime-env-json "${RUNTIME_ENV_JSON:-"{}"}" -- \
    env -C "$PWD" python -m agentsdk train "$config" "out=$out" "$@" 2>&1 |
    tee "$out.logs/$stamp.log" &
  local status=0
  wait %+ || status=$?
  job=
  return "$status"
}

ray_job() {
  no_proxy='*' NO_PROXY='*' ray job "$@"
}

start_ray() {
  local log=$1 port=${RAY_DASHBOARD_PORT:-8265}
  # By default Ray calls outside hosts. This file and the three variables after it stop that.
  ray_home=$(mktemp -d)
  echo '{}' >"$ray_home/ray_bootstrap_config.yaml"
  export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
  export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0
  export GLOO_SOCKET_IFNAME=lo RAY_AUTH_MODE=token RAY_API_SERVER_ADDRESS=http://127.0.0.1:$port
  RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  export RAY_AUTH_TOKEN
  export RAY_JOB_STOP_WAIT_TIME_S=600 # time to save the finished steps
  export PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local}
  RUNTIME_ENV_JSON="{\"env_vars\": {\"HOME\": \"$HOME\"}}"

  HOME=$ray_home PYTHONUNBUFFERED=1 \
    ray start --head --block --port 0 --dashboard-host 127.0.0.1 --dashboard-port "$port" \
    --dashboard-agent-listen-port 0 >"$log" 2>&1 &
  ray_pid=$!
  until grep -qs 'Ray runtime started' "$log"; do
    kill -0 "$ray_pid" 2>/dev/null || { echo "Ray did not start; see $log" >&2; exit 1; }
    sleep 1
  done
}

stop_what_we_started() {
  [[ -z ${job:-} ]] || ray_job stop "$job" || true
  if [[ -n ${ray_pid:-} ]]; then
    kill "$ray_pid" 2>/dev/null && wait "$ray_pid" || true
    rm -rf "$ray_home"
  fi
}
