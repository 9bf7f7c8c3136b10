# One batch job. Start as many as you like with submit.sh: those that find no free GPU wait for one.
#
# It is not "mode: replicated-job". Managers before Docker 29.6 count the finished tasks of such a job as still holding
# their GPUs, and can stop running tasks for that at the next node update. They forget a plain task once it has ended.
version: "3.8"

services:
  job:
    image: ${IMAGE:-registry.example.com/batch}
    command: [process, "${INPUT:-input.parquet}"]
    deploy:
      restart_policy:
        condition: none
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec:
                kind: gpu_t4
                value: 1
