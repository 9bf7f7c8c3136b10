"""Holding the whole history of a soak's jobs to the guarantees. Each job notes its own starts and ends."""

from swarmhook.jobs.runs import MOST_LOSSES

FILE = "/var/witness/history"


def script(name, work):
    return f"echo {name} start | tee -a /witness/history; {work}; echo {name} end | tee -a /witness/history"


def check(swarm, jobs, may_requeue_by_name):
    lines = [line for node in swarm.nodes for line in node.attempt(f"cat {FILE}").stdout.splitlines()]
    assert {job["name"] for job in jobs} >= may_requeue_by_name.keys(), "a job was lost"
    for job in jobs:
        own = [line for line in lines if line.split()[0] == job["name"]]
        starts, ends = (own.count(f"{job['name']} {word}") for word in ("start", "end"))
        may_requeue = may_requeue_by_name.get(job["name"], True)
        assert may_requeue or starts <= 1, f"{job} started twice"
        assert job["state"] != "done" or ends, f"{job} is done and never finished"
        # A stop can come between a job's last line and its exit, but only then may it finish twice.
        assert ends <= 1 or job["requeued"] or job["priority"] == "low", f"{job} ran again for no reason"
        was_given_up = job["exit_status"] == 125 and (job["requeued"] == MOST_LOSSES or not may_requeue)
        assert job["state"] == "done" or was_given_up, f"{job} did not get to finish"
        logged = swarm.manager.attempt(f"swarmhook job logs {job['name']}").stdout.splitlines()
        assert set(logged) <= set(own) and logged.count(f"{job['name']} end") >= (job["state"] == "done"), job
