"""Started by the front scripts as `python -I -S launch.py FORMAT ROLE RUNC PROC_STAT ARGUMENTS...`.

Installed scripts outlive upgrades, so this file's place and these arguments must stay as they are. With the role
`check` it only loads the code for a container without a reservation, which tells the script that it can be relied on.
"""

import gc
import sys

if __name__ == "__main__":
    gc.disable()  # the process lives for a few milliseconds
    sys.path.append(__file__.rsplit("/", 3)[0])
    from swarmhook.runtime.programs import ignored_signals

    _format, role, runc, proc_stat, *arguments = sys.argv[1:]
    if role == "check":
        from swarmhook.runtime import inherited, prestart, unreserved, wrapper  # noqa: F401
    elif role == "prestart":
        from swarmhook.runtime import prestart

        prestart.run(arguments, ignored_signals(proc_stat))
    else:
        from swarmhook.runtime import wrapper

        wrapper.run(arguments, runc, ignored_signals(proc_stat))
