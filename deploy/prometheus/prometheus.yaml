global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: warmgate
    # Each gateway has its own counters, so scrape every address and never a load balancer.
    dns_sd_configs:
      - names: [gateways]
        type: A
        port: 8080
        refresh_interval: 5s
