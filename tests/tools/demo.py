"""`make demo`: the real configure and the real runtime, on a scratch folder."""

import shutil
import subprocess
import tempfile

from swarmhook.base import paths

from ..support.machine import NVD, REPOSITORY, SCRIPTS, Machine


def show(machine, *arguments):
    print(f"\n$ swarmhook {' '.join(arguments)}")
    command = [SCRIPTS / "swarmhook", *arguments]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command, env=machine.env, cwd=REPOSITORY, check=True, **output).stdout


def main():
    with tempfile.TemporaryDirectory(prefix="swarmhook-demo-") as folder:
        machine = Machine(folder)
        print("A node with a T4 and an L4, in a scratch folder. runc and NVIDIA's runtime only record their calls.")
        shown = show(
            machine, "configure", "--root", str(machine.root), "--gpus-from", "config/inventories/t4-and-l4.csv"
        )
        print(f"(the diff starts with a new sh script, {paths.RUNTIME_FRONT})")
        print(shown[shown.index(f"--- /dev/null\n+++ {paths.CONFIG}") :], end="")
        print(show(machine, "resolve", "config/bundle"), end="")

        bundle = shutil.copytree(REPOSITORY / "config/bundle", machine.folder / "task")
        print(f"\n$ {paths.RUNTIME_FRONT} create --bundle {bundle} task")
        outcome = machine.create_from(bundle)
        print(f"The image said {NVD}=all. {outcome.went_to} was handed a spec with:")
        print(f"{NVD}={','.join(outcome.visible)}")


if __name__ == "__main__":
    main()
