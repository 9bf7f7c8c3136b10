#!/bin/sh
# swarmhook's prestart front, format 1. Written by `swarmhook configure --hook`; edits are overwritten.
# NVIDIA's runtime runs this for every container, so only a GPU container needs more than sh.
python=@PYTHON@
launcher=@LAUNCHER@
grep=@GREP@
unreserved=@UNRESERVED@

# runc runs hooks in the bundle. Anywhere else there is no such file, and Python reads the state.
LC_ALL=C "$grep" -qsF @MENTIONS@ config.json
[ $? -ne 1 ] || exit 0

if [ -x "$python" ] && [ -f "$launcher" ]; then
    read -r proc_stat 2>/dev/null </proc/$$/stat
    exec "$python" -I -S "$launcher" 1 prestart '' "$proc_stat" "$@"
fi

# swarmhook has been uninstalled, so only a reservation cannot be served.
if "$grep" -qsE @RESERVATION@ config.json; then
    echo "swarmhook: this container reserves a GPU but swarmhook is no longer installed;" \
        "install it and run 'swarmhook configure'" >&2
    exit 1
fi
if [ "$unreserved" = allow ] && nvidia=$(PATH=$PATH:@STANDARD_PATH@ command -v nvidia-container-runtime-hook); then
    exec "$nvidia" "$@"
fi
