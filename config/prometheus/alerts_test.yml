# Run with: promtool test rules alerts_test.yml
rule_files:
  - alerts.yml
evaluation_interval: 1m

tests:
  - name: a failed card fires at once and ends when it returns; a cordon is no alert
    interval: 1m
    input_series:
      - series: swarmhook_gpu_state{instance="a", gpu="1", state="failed"}
        values: 0 1 0
      - series: swarmhook_gpu_state{instance="a", gpu="2", state="cordoned"}
        values: 1 1 1
    alert_rule_test:
      - {eval_time: 0m, alertname: SwarmhookGpuFailed}
      - eval_time: 1m
        alertname: SwarmhookGpuFailed
        exp_alerts:
          - exp_labels: {instance: a, gpu: "1", state: failed, severity: critical}
            exp_annotations:
              summary: GPU 1 on a has failed. Run 'swarmhook status' there to see why.
      - {eval_time: 2m, alertname: SwarmhookGpuFailed}

  - name: faults of a node fire only when they last
    interval: 1m
    input_series:
      - {series: 'swarmhook_driver_up{instance="a"}', values: 0x20}
      - {series: 'swarmhook_driver_up{instance="b"}', values: 1x20}
      - {series: 'up{job="swarmhook", instance="a"}', values: 0x20}
      - {series: 'up{job="other", instance="b"}', values: 0x20}
      - {series: 'swarmhook_doctor_healthy{instance="a"}', values: 0x20}
      - {series: 'swarmhook_doctor_healthy{instance="b"}', values: 1x20}
      - {series: 'swarmhook_monitor_last_pass_timestamp_seconds{instance="a"}', values: 0x20}
      - {series: 'swarmhook_monitor_last_pass_timestamp_seconds{instance="b"}', values: 0+60x20}
    alert_rule_test:
      - {eval_time: 3m, alertname: SwarmhookDriverSilent}
      - {eval_time: 3m, alertname: SwarmhookMonitorDown}
      - {eval_time: 3m, alertname: SwarmhookMonitorStalled}
      - {eval_time: 14m, alertname: SwarmhookDoctorFails}
      - eval_time: 6m
        alertname: SwarmhookDriverSilent
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The NVIDIA driver on a does not answer, so the health of its GPUs is unknown.
      - eval_time: 6m
        alertname: SwarmhookMonitorDown
        exp_alerts:
          - exp_labels: {instance: a, job: swarmhook, severity: warning}
            exp_annotations:
              summary: The monitor on a cannot be scraped.
      - eval_time: 6m
        alertname: SwarmhookMonitorStalled
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The monitor on a has stalled. See 'journalctl -u swarmhook-monitor' there.
      - eval_time: 16m
        alertname: SwarmhookDoctorFails
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: A check fails on a. Run 'swarmhook doctor' there.

  - name: a run of refusals fires; one refusal, reassignments and a new log do not
    interval: 1m
    input_series:
      - {series: 'swarmhook_events_total{instance="a", event="refused"}', values: 0+2x10}
      - {series: 'swarmhook_events_total{instance="b", event="refused"}', values: 900x4 0x2 1x2}
      - {series: 'swarmhook_events_total{instance="b", event="reassigned"}', values: 0+9x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: SwarmhookContainersRefused
        exp_alerts:
          - exp_labels: {instance: a, event: refused, severity: warning}
            exp_annotations:
              summary: Containers on a are being refused. Run 'swarmhook status' there to see why.

  - name: a user with no reservation matters on a reserved card, unless it opted out
    interval: 1m
    input_series:
      - {series: 'swarmhook_gpu_unreserved_users{instance="a", gpu="0", how="process"}', values: 1x15}
      - {series: 'swarmhook_gpu_slots_held{instance="a", gpu="0"}', values: 1x15}
      - {series: 'swarmhook_gpu_unreserved_users{instance="a", gpu="1", how="process"}', values: 1x15}
      - {series: 'swarmhook_gpu_slots_held{instance="a", gpu="1"}', values: 0x15}
      - {series: 'swarmhook_gpu_unreserved_users{instance="a", gpu="2", how="monitoring"}', values: 1x15}
      - {series: 'swarmhook_gpu_slots_held{instance="a", gpu="2"}', values: 1x15}
    alert_rule_test:
      - eval_time: 11m
        alertname: SwarmhookUnreservedUser
        exp_alerts:
          - exp_labels: {instance: a, gpu: "0", severity: warning}
            exp_annotations:
              summary: GPU 0 on a is reserved, and someone else has it too.

  - name: only the task that passes its reservation fires
    interval: 1m
    input_series:
      - {series: 'swarmhook_holder_memory_used_bytes{instance="a", holder="llm.1"}', values: 7x10}
      - {series: 'swarmhook_holder_memory_reserved_bytes{instance="a", holder="llm.1"}', values: 6x10}
      - {series: 'swarmhook_holder_memory_used_bytes{instance="a", holder="llm.2"}', values: 6x10}
      - {series: 'swarmhook_holder_memory_reserved_bytes{instance="a", holder="llm.2"}', values: 6x10}
      - {series: 'swarmhook_holder_memory_used_bytes{instance="a", holder="whole.1"}', values: 9x10}
    alert_rule_test:
      - eval_time: 6m
        alertname: SwarmhookMemoryOverReservation
        exp_alerts:
          - exp_labels: {instance: a, holder: llm.1, severity: warning}
            exp_annotations:
              summary: llm.1 on a uses more GPU memory than it reserved.

  - name: a long queue fires once, however many managers see it
    interval: 1m
    input_series:
      - {series: 'swarmhook_waiting_tasks{instance="a", kind="gpu_t4"}', values: 2x40}
      - {series: 'swarmhook_waiting_tasks{instance="b", kind="gpu_t4"}', values: 2x40}
      - {series: 'swarmhook_waiting_tasks{instance="a", kind="gpu_l4"}', values: 0x40}
    alert_rule_test:
      - {eval_time: 29m, alertname: SwarmhookTasksWaiting}
      - eval_time: 31m
        alertname: SwarmhookTasksWaiting
        exp_alerts:
          - exp_labels: {kind: gpu_t4, severity: info}
            exp_annotations:
              summary: Tasks have waited for gpu_t4 for 30 minutes. Run 'swarmhook status' on a manager.
