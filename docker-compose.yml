# export RQLIMIT_DASHBOARD_TOKEN=$(openssl rand -hex 16)
# docker compose up --build --scale worker=4
services:
  redis:
    image: redis:8
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis-data:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      retries: 30

  worker:
    <<: &rqlimit
      build: .
      init: true
      restart: unless-stopped
      environment:
        RQLIMIT_URL: redis://redis:6379/0
      depends_on:
        redis:
          condition: service_healthy
    command: [rqlimit, worker, --concurrency, "10", --health-port, "8081"]
    stop_grace_period: 45s # The --grace of 25s, and then the stop hooks.
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8081/ready')"]
      interval: 10s

  dashboard:
    <<: *rqlimit
    command: [rqlimit, dashboard, --host, 0.0.0.0]
    environment:
      RQLIMIT_URL: redis://redis:6379/0
      RQLIMIT_DASHBOARD_TOKEN: # From the shell. Without one, the dashboard says so and exits.
    restart: on-failure:1
    ports: ["127.0.0.1:8765:8765"]

volumes:
  redis-data:
