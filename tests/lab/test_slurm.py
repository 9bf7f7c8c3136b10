"""Real Slurm, with its device cgroups, in front of real Compose."""

import re

from ..support import gpus
from ..support.machine import REPOSITORY
from .conftest import require
from .host import wait_for

# NVML's order is not that of /dev, as on many real machines.
CARDS = [gpus.t4(1), gpus.t4(0), gpus.l4(2)]
SLURM_CONF = """
ClusterName=lab
SlurmctldHost=a(127.0.0.1)
SlurmUser=root
StateSaveLocation=/var/spool/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SlurmctldLogFile=/var/log/slurmctld.log
SlurmdLogFile=/var/log/slurmd.log
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MpiDefault=none
GresTypes=gpu
NodeName=a NodeAddr=127.0.0.1 CPUs=8 Gres={gres}
PartitionName=gpu Nodes=a Default=YES
"""


def start_slurm(node, printed="", constrained="yes"):
    require("slurmctld", "slurmd", "sbatch", "munged")
    printed = printed or node.run("swarmhook slurm gres")
    node.write("/etc/slurm/gres.conf", printed + "\n")
    node.write("/etc/slurm/slurm.conf", SLURM_CONF.format(gres=re.search(r" Gres=(\S+)", printed)[1]))
    node.write("/etc/slurm/cgroup.conf", f"CgroupPlugin=cgroup/v1\nConstrainDevices={constrained}\n")
    node.run("echo '127.0.0.1 a' >>/etc/hosts; mkdir -p /run/munge /var/spool/slurmctld /var/spool/slurmd")
    node.run("(munged --force && slurmctld && slurmd) </dev/null >/var/log/slurm-start.log 2>&1")
    wait_for(lambda: node.attempt("sinfo -h -o %T").stdout.strip() == "idle", "the Slurm node to come up")


def test_concurrent_jobs_run_their_containers_on_their_own_gpus(lab):
    (a,) = lab.nodes("--unreserved deny", cgroup_v1=True, a=CARDS)
    a.start_docker()
    start_slurm(a)
    assert a.run("sinfo -h -o %G") == "gpu:t4:2,gpu:l4:1"
    assert "no GPU" in a.attempt("srun swarmhook slurm run -- true").stderr
    assert a.run("srun --gres=gpu:l4:1 printenv CUDA_VISIBLE_DEVICES") == "0"
    assert a.run("srun --gres=gpu:l4:1 swarmhook slurm run -- printenv CUDA_VISIBLE_DEVICES") == CARDS[2].uuid

    container = "docker run --rm -e CUDA_VISIBLE_DEVICES -e NVIDIA_VISIBLE_DEVICES -e SWARMHOOK_UNRESERVED=allow cuda"
    show = "sh -c 'echo $CUDA_VISIBLE_DEVICES /dev/nvidia[0-9]*'"
    assert a.run(f"srun --gres=gpu:l4:1 swarmhook slurm run --from-zero -- {container} {show}") == "0 /dev/nvidia2"

    a.run(f"cp -r {REPOSITORY}/config/slurm /run/project")
    submit = "cd /run/project && IMAGE=cuda SECONDS_TO_RUN=600 sbatch --parsable"
    jobs = [a.run(f"{submit} job.sh") for _ in range(2)]
    wait_for(lambda: len(a.run("docker ps -q").split()) == 2, "both jobs' containers")
    assert [a.gpus_of(f"slurm-{job}-train-1") for job in jobs] == [["/dev/nvidia0"], ["/dev/nvidia1"]]
    a.run(f"scancel {' '.join(jobs)}")
    wait_for(lambda: not a.run("docker ps -q; squeue -h"), "the cancelled jobs to remove their containers")

    job = a.run(f"{submit} --gres=gpu:t4:2 job.sh")
    wait_for(lambda: a.run("docker ps -q"), "the two-GPU job's container")
    assert a.gpus_of(f"slurm-{job}-train-1") == ["/dev/nvidia0", "/dev/nvidia1"]


IN_ORDER = [gpus.t4(0), gpus.l4(1)]
L4_JOB = "srun --gres=gpu:l4:1 swarmhook slurm run -- printenv CUDA_VISIBLE_DEVICES"


def test_an_unconstrained_job_gets_its_own_gpu(lab):
    (a,) = lab.nodes(None, cgroup_v1=True, a=IN_ORDER)
    start_slurm(a, constrained="no")
    assert a.run(L4_JOB) == IN_ORDER[1].uuid


def test_a_job_is_not_given_a_card_that_slurm_does_not_manage(lab):
    (a,) = lab.nodes(None, cgroup_v1=True, a=IN_ORDER)
    start_slurm(a, "Name=gpu Type=l4 File=/dev/nvidia1\n# Gres=gpu:l4:1")
    done = a.attempt(L4_JOB)
    assert (done.returncode, done.stdout) == (1, "") and "Slurm manages 1" in done.stderr
