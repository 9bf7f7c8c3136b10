"""The job queue. A job is a plain service that has no task until the leader's monitor admits it."""
