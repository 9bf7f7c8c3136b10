"""Started by the front scripts as `python -I -S launch.py FORMAT ROLE RUNC PROC_STAT ARGUMENTS...`.

Installed scripts outlive upgrades, so this file's place and these arguments must stay as they are. The role `check`
only loads the code for a container without a reservation, which tells the script that it can be relied on. `advise`
loads it first too, so that it says nothing if any is damaged.
"""

import gc
import sys

if __name__ == "__main__":
    gc.disable()  # the process lives for a few milliseconds
    sys.path.append(__file__.rsplit("/", 3)[0])
    from swarmhook.base.programs import ignored_signals

    script_format, role, runc, proc_stat, *arguments = sys.argv[1:]
    if role == "check":
        from swarmhook.runtime import image_variables, prestart, unreserved, wrapper
    elif role == "advise":
        from swarmhook.runtime import image_variables, unreserved, wrapper  # noqa: F401

        # A script of format 4 or later passes the container's stderr as descriptor 3.
        wrapper.advise(arguments, 3 if int(script_format) >= 4 else wrapper.STDERR)
    elif role == "prestart":
        from swarmhook.runtime import prestart

        prestart.run(arguments, ignored_signals(proc_stat))
    else:
        from swarmhook.runtime import wrapper

        wrapper.run(arguments, runc, ignored_signals(proc_stat))
