# A live dashboard at http://127.0.0.1:3000, on simulated traffic:
#   docker compose -f deploy/compose.yaml up --build
# Add `--profile gpu` before `up` for vLLM and a second gateway in front of it.
# Nothing here asks for a password, so every port is published on loopback only.
name: warmgate

x-warmgate: &warmgate
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-gateway: &gateway
  <<: *warmgate
  stop_grace_period: 130s # Streams may drain for 120 s.
  networks:
    default:
      aliases: [gateways] # Prometheus scrapes whatever has this name.

services:
  gateway:
    <<: *gateway
    volumes: ["./compose:/etc/warmgate:ro"]
    ports: ["127.0.0.1:8080:8080"]
    depends_on:
      redis: {condition: service_healthy}
      provider: {condition: service_started}

  provider:
    <<: *warmgate
    entrypoint: [loadgen, provider]
    command: --host 0.0.0.0 --port 8000 --cache-ttl 10 --rpm 3000 --tpm 60000000 --latency 0.05
    healthcheck: {disable: true}

  # An hour of coding agents in two minutes, with a TTL that is as much shorter. Restarting makes it loop.
  replay:
    <<: *warmgate
    entrypoint: [sh, -c]
    command:
      - >-
        loadgen generate agents --size 0.5 -o /tmp/agents.jsonl &&
        exec loadgen replay /tmp/agents.jsonl --target http://gateway:8080 --speed 30 --yes
    healthcheck: {disable: true}
    depends_on:
      gateway: {condition: service_healthy}

  redis:
    image: redis:8.2-alpine
    command: [redis-server, --save, ""]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml, --storage.tsdb.path=/prometheus]
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.2.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/warmgate.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    restart: unless-stopped

  vllm:
    profiles: [gpu]
    image: vllm/vllm-openai:${VLLM_TAG:-v0.32.0}
    entrypoint: [bash, /recipes/vllm.sh]
    command: ["${VLLM_MODEL:-Qwen/Qwen2.5-1.5B-Instruct}"]
    environment: [HOST=0.0.0.0, PORT=8000, HF_TOKEN]
    volumes: ["./engines:/recipes:ro", "models:/root/.cache/huggingface"]
    shm_size: 8gb
    restart: unless-stopped
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  gateway-gpu:
    <<: *gateway
    profiles: [gpu]
    command: serve --config /etc/warmgate/vllm.toml --host 0.0.0.0
    volumes: ["./compose:/etc/warmgate:ro"]
    ports: ["127.0.0.1:8081:8080"]
    depends_on: [vllm]

volumes:
  models:
