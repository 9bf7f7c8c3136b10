#!/bin/sh
# swarmhook's prestart front, format 2. Written by `swarmhook configure --hook`; edits are overwritten.
# NVIDIA's runtime runs this for every container, so only a GPU container needs more than sh.
python=@PYTHON@
launcher=@LAUNCHER@
grep=@GREP@
unreserved=@UNRESERVED@

# A container that may want no GPU must start even if Python is damaged, so for it Python is tried first.
can_decide() {
    [ -x "$python" ] && [ -f "$launcher" ] || return 1
    case $mentions in
        @RESERVING_MENTIONS@) return 0 ;;
    esac
    "$python" -I -S "$launcher" 2 check '' '' </dev/null >/dev/null 2>&1
}

# runc runs hooks in the bundle. Anywhere else there is no such file, and Python reads the state.
mentions=$(LC_ALL=C "$grep" -osF @MENTIONS@ config.json)
[ $? -ne 1 ] || exit 0

if can_decide; then
    read -r proc_stat 2>/dev/null </proc/$$/stat
    exec "$python" -I -S "$launcher" 2 prestart '' "$proc_stat" "$@"
fi

# swarmhook is uninstalled or damaged, so only a reservation cannot be served.
if "$grep" -qsE @RESERVATION@ config.json; then
    echo "swarmhook: this container reserves a GPU but swarmhook is no longer installed or cannot run;" \
        "reinstall it and run 'swarmhook configure'" >&2
    exit 1
fi
if [ "$unreserved" = allow ] && nvidia=$(PATH=$PATH:@STANDARD_PATH@ command -v nvidia-container-runtime-hook); then
    exec "$nvidia" "$@"
fi
