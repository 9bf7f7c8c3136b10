"""The labels of services and containers by which the parts of a cluster recognise each other."""

# Swarm sets these.
TASK_LABEL = "com.docker.swarm.task.id"
SERVICE_ID_LABEL = "com.docker.swarm.service.id"
NODE_LABEL = "com.docker.swarm.node.id"

# On a job's service this label holds the job's record. On its containers, and on its config, it holds its name.
JOB_LABEL = "swarmhook.job"
OWNER_LABEL = "swarmhook.owner"
GRACE_LABEL = "swarmhook.job.grace"  # the seconds that the job has to stop
RUN_LABEL = "swarmhook.job.run"  # which of the job's runs the container belongs to

# swarmhook's own services and their containers carry this label.
ROLE_LABEL = "swarmhook.role"
