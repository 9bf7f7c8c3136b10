#!/bin/sh
# swarmhook's runtime front, format 4. Written by `swarmhook configure`; edits are overwritten.
# Every container and health check runs this, so only creating a GPU container needs more than sh.
# Keep this file while containers that were created under it exist.
python=@PYTHON@
launcher=@LAUNCHER@
runc=@RUNC@
grep=@GREP@
unreserved=@UNRESERVED@

refuse() {
    [ -z "$log" ] || printf '{"level":"error","msg":"swarmhook: %s"}\n' "$1" >>"$log"
    printf 'swarmhook: %s\n' "$1" >&2
    exit 1
}

verb='' bundle=. log='' value_of='' container='' signal=''
for argument do
    case $value_of in
        '') ;;
        bundle) bundle=$argument value_of=''; continue ;;
        log) log=$argument value_of=''; continue ;;
        *) value_of=''; continue ;;
    esac
    case $argument in
        --) [ -z "$verb" ] || break ;;
        @BUNDLE_FLAGS@) value_of=bundle ;;
        @BUNDLE_ASSIGNMENTS@) bundle=${argument#*=} ;;
        -log|--log) value_of=log ;;
        -log=*|--log=*) log=${argument#*=} ;;
        @VALUE_FLAGS@) value_of=other ;;
        @INFO_FLAGS@) verb=''; break ;;
        -*) ;;
        @CREATING_VERBS@|kill) verb=${verb:-$argument} ;;
        *) [ -n "$verb" ] || break; container=${container:-$argument} signal=$argument ;;
    esac
done

# A job that is told to stop may still end with status 0, so each signal to one is noted.
if [ "$verb" = kill ]; then
    verb='' run=$SWARMHOOK_ROOT@UNFINISHED_RUNS@/${container:-none}
    [ ! -d "$run" ] || echo "$signal" 2>/dev/null >>"$run/@SIGNALS_FILE@"
fi

[ -x "$runc" ] || runc=$(PATH=$PATH:@STANDARD_PATH@ command -v runc) || refuse "runc is gone; reinstall it"
[ ! "$runc" -ef "$0" ] || refuse "runc is a link to swarmhook; reinstall runc"
[ -n "$verb" ] && [ -z "$SWARMHOOK_HANDED_OVER" ] || exec "$runc" "$@"

spec=${bundle:-.}/config.json
mentions=$(LC_ALL=C "$grep" -osF @MENTIONS@ -- "$spec")
[ $? -ne 1 ] || exec "$runc" "$@"

if [ -x "$python" ] && [ -f "$launcher" ]; then
    case $mentions in
        @RESERVING_MENTIONS@)
            read -r proc_stat 2>/dev/null </proc/$$/stat
            exec "$python" -I -S "$launcher" 4 runtime "$runc" "$proc_stat" "$@" ;;
    esac
    # A container that may want no GPU must start even if Python is damaged, so Python only says what comes next.
    next=$("$python" -I -S "$launcher" 4 advise '' '' "$@" </dev/null 3>&2 2>/dev/null)
    case $next in
        runc) exec "$runc" "$@" ;;
        nvidia:*) SWARMHOOK_HANDED_OVER=1 exec "${next#*:}" "$@" ;;
        trusting:*) SWARMHOOK_HANDED_OVER=1 XDG_CONFIG_HOME=$SWARMHOOK_ROOT@TRUSTING_CONFIG_HOME@ exec "${next#*:}" "$@" ;;
        swarmhook:*) printf '%s\n' "$next" >&2; exit 1 ;;
    esac
fi

# swarmhook is uninstalled or damaged, so only a reservation cannot be served.
! "$grep" -qsE @RESERVATION@ -- "$spec" ||
    refuse "this container has a reservation but swarmhook is no longer installed or cannot run; reinstall it and run 'swarmhook configure'"
if [ "$unreserved" = allow ] && nvidia=$(command -v nvidia-container-runtime); then
    SWARMHOOK_HANDED_OVER=1 exec "$nvidia" "$@"
fi
exec "$runc" "$@"
