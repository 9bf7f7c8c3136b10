#!/bin/sh
# A lab node has no systemd. This starts, stops and reloads its real dockerd in the same way.
echo "$*" >>/run/systemctl.calls
pid=$(cat /run/docker.pid 2>/dev/null)

stop() {
    [ -z "$pid" ] || kill "$pid" 2>/dev/null
    while [ -n "$pid" ] && kill -0 "$pid" 2>/dev/null; do sleep 0.05; done
}

start() {
    rm -f /run/dockerd.exited /run/docker.pid
    setsid -f sh -c "dockerd $(cat /etc/lab-dockerd-flags); touch /run/dockerd.exited" \
        >>/var/log/dockerd.log 2>&1 </dev/null
    until docker info >/dev/null 2>&1; do
        [ ! -e /run/dockerd.exited ] || { echo "Job for docker.service failed." >&2; exit 1; }
        sleep 0.05
    done
}

case $1 in
    show) printf 'LoadState=loaded\nNeedDaemonReload=no\n' ;;
    reload) kill -HUP "$pid" ;;
    stop) stop ;;
    start) start ;;
    restart) stop; start ;;
esac
