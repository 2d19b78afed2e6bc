global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: dagagent
    static_configs:
      - targets: ["dagagent:1323"]
