groups:
  - name: swarmhook
    rules:
      # No waiting time: the monitor fails a card only on evidence.
      - alert: SwarmhookGpuFailed
        expr: swarmhook_gpu_state{state="failed"} == 1
        labels:
          severity: critical
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} has failed. Run 'swarmhook status' there to see why.

      # A driver that is too old to give a verdict is no news, so only a loss of sight counts.
      - alert: SwarmhookDriverSilent
        expr: swarmhook_driver_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The NVIDIA driver on {{ $labels.instance }} does not answer, so the health of its GPUs is unknown.

      - alert: SwarmhookMonitorStalled
        expr: time() - swarmhook_monitor_last_pass_timestamp_seconds > 180
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: The monitor on {{ $labels.instance }} has stalled. See 'journalctl -u swarmhook-monitor' there.

      - alert: SwarmhookMonitorDown
        expr: up{job="swarmhook"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The monitor on {{ $labels.instance }} cannot be scraped.

      - alert: SwarmhookDoctorFails
        expr: swarmhook_doctor_healthy == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A check fails on {{ $labels.instance }}. Run 'swarmhook doctor' there.

      - alert: SwarmhookContainersRefused
        expr: increase(swarmhook_events_total{event="refused"}[10m]) > 3
        labels:
          severity: warning
        annotations:
          summary: Containers on {{ $labels.instance }} are being refused. Run 'swarmhook status' there to see why.

      - alert: SwarmhookUnreservedUser
        expr: |
          sum without (how) (swarmhook_gpu_unreserved_users{how!="monitoring"}) > 0
          and swarmhook_gpu_slots_held > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: GPU {{ $labels.gpu }} on {{ $labels.instance }} is reserved, and someone else has it too.

      - alert: SwarmhookMemoryOverReservation
        expr: swarmhook_holder_memory_used_bytes > swarmhook_holder_memory_reserved_bytes
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.holder }} on {{ $labels.instance }} uses more GPU memory than it reserved."

      # Every manager reports the same queue.
      - alert: SwarmhookTasksWaiting
        expr: max by (kind) (swarmhook_waiting_tasks) > 0
        for: 30m
        labels:
          severity: info
        annotations:
          summary: Tasks have waited for {{ $labels.kind }} for 30 minutes. Run 'swarmhook status' on a manager.
