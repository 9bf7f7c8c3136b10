# Scrapes nodes whose /etc/default/swarmhook-monitor holds: OPTIONS=--listen :9477
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: swarmhook
    static_configs:
      - targets: ["localhost:9477"]
