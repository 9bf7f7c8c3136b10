#!/bin/sh
# On a manager: runs batch.yaml as the stack NAME, waits for it to end, prints its output and removes it.
# It exits with 0 if the job did. If it is interrupted, it removes the job too.
#
#     for day in mon tue wed; do INPUT=$day.parquet ./submit.sh "embed-$day" >"$day.log" 2>&1 & done; wait
set -eu
name=${1:?usage: submit.sh NAME [OPTIONS OF docker stack deploy]}
shift

stacks=$(docker stack ls --format '{{.Name}}')
if printf '%s\n' "$stacks" | grep -qixF -e "$name"; then
    echo "there is already a stack called $name: choose another name" >&2
    exit 2
fi

trap 'docker stack rm "$name" >/dev/null' EXIT
trap 'exit 1' HUP INT TERM
docker stack deploy --compose-file "$(dirname "$0")/batch.yaml" "$@" "$name" >/dev/null

while :; do
    # A manager may not answer for a moment, which is no reason to end the job.
    if state=$(docker service ps --no-trunc --format '{{.CurrentState}} {{.Error}}' "${name}_job" 2>&1); then
        case $state in Complete* | Failed* | Rejected* | Shutdown* | Orphaned*) break ;; esac
    else
        case $state in *"no such service"*) break ;; esac
    fi
    sleep 2
done

docker service logs --raw "${name}_job" || true
case $state in Complete*) exit 0 ;; esac
echo "$name: $state" >&2
exit 1
