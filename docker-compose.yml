# deploy/make-env && docker compose up --detach --build --wait
# docs/deployment.md has the rest.
name: gpulse

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: {driver: local}  # unlike the default driver, this one rotates logs

x-server: &server
  <<: *confined
  build: .
  init: true
  tmpfs: [/tmp, "/var/lib/gpulse:uid=10001,gid=10001,mode=0700"]
  env_file: .env
  environment:
    GPULSE_SECRET_KEY: ${GPULSE_SECRET_KEY:?run deploy/make-env first}
    GPULSE_DATABASE_URL: postgresql://gpulse@postgres:5432/gpulse
    # Not in the URL, so that it needs no percent-encoding.
    PGPASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-env first}
    GPULSE_REDIS_URL: redis://:${REDIS_PASSWORD:?run deploy/make-env first}@redis:6379/0
    # Handed to agents only once Redis is published where they can reach it.
    GPULSE_AGENT_BROKER_URL: ${BROKER_ADDRESS:+redis://gpulse-agent:${REDIS_AGENT_PASSWORD}@${BROKER_ADDRESS}:${BROKER_PORT:-8471}/0}
    GPULSE_OWN_LOOPBACK: "1"
  depends_on:
    # Not Redis: alerting does not need it, and every role waits for it by itself.
    postgres: {condition: service_healthy}
  stop_grace_period: 30s

x-check: &check
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 2m

services:
  web:
    <<: *server
    command: [web, --host, 0.0.0.0, --port, "8470"]
    ports: ["${WEB_ADDRESS:-127.0.0.1}:${WEB_PORT:-8470}:8470"]
    healthcheck:
      <<: *check
      test: [CMD, gpulse, health, web, --port, "8470"]

  worker:
    <<: *server
    command: [worker]
    deploy:
      replicas: ${WORKERS:-2}
    healthcheck:
      <<: *check
      test: [CMD, gpulse, health, worker]

  beat:
    <<: *server
    command: [beat]
    healthcheck:
      <<: *check
      test: [CMD, gpulse, health, beat]

  postgres:
    <<: *confined
    image: postgres:17-bookworm
    user: postgres
    environment:
      POSTGRES_USER: gpulse
      POSTGRES_DB: gpulse
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run deploy/make-env first}
    volumes: ["postgres:/var/lib/postgresql/data"]
    tmpfs: [/tmp, "/run/postgresql:mode=1777"]
    shm_size: 256mb
    stop_grace_period: 1m
    healthcheck:
      <<: *check
      # Over TCP, since the temporary server that initializes the database also accepts connections on the Unix socket.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, gpulse]

  redis:
    <<: *confined
    image: redis:7.4-bookworm
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run deploy/make-env first}
      AGENT_PASSWORD: ${REDIS_AGENT_PASSWORD:?run deploy/make-env first}
    # The settings are passed on standard input, which keeps the passwords out of the process list.
    command:
      - sh
      - -c
      - |
        case $$REDISCLI_AUTH$$AGENT_PASSWORD in *[!A-Za-z0-9._~-]*)
          echo "REDIS_PASSWORD and REDIS_AGENT_PASSWORD go into URLs: use only letters, digits and . _ ~ -" >&2
          exit 2
        esac
        exec redis-server - <<END
        bind 0.0.0.0
        port 6379
        dir /data
        appendonly yes
        save ""
        maxmemory ${REDIS_MAXMEMORY:-512mb}
        maxmemory-policy noeviction
        requirepass $$REDISCLI_AUTH
        user gpulse-agent on >$$AGENT_PASSWORD %W~gpulse.reports +lpush +ping
        END
    ports: ["${BROKER_ADDRESS:-127.0.0.1}:${BROKER_PORT:-8471}:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *check
      # PING, not a write: a full Redis is healthy, since the workers drain it.
      test: [CMD-SHELL, "redis-cli -h 127.0.0.1 -p 6379 ping | grep -qx PONG"]

  # This machine's own GPUs. Needs the NVIDIA Container Toolkit, and AGENT_TOKEN in .env at its first start.
  agent:
    <<: *confined
    profiles: [agent]
    build: {context: ., target: agent}
    command: [agent, "--server=http://${WEB_ADDRESS:-127.0.0.1}:${WEB_PORT:-8470}", --state-dir=/var/lib/gpulse-agent]
    environment:
      GPULSE_TOKEN: ${AGENT_TOKEN:-}
      GPULSE_AGENT_BROKER_URL: redis://gpulse-agent:${REDIS_AGENT_PASSWORD}@${BROKER_ADDRESS:-127.0.0.1}:${BROKER_PORT:-8471}/0
    # Docker gives added capabilities to root alone.
    user: "0:0"
    cap_add: [SYS_PTRACE, DAC_READ_SEARCH, SYSLOG]
    # Docker's AppArmor profile hides the environment and files of processes outside containers.
    security_opt: ["no-new-privileges:true", "apparmor:unconfined"]
    pid: host
    uts: host
    cgroup: host
    network_mode: host
    devices: ["/dev/kmsg:/dev/kmsg:r"]
    volumes:
      - agent:/var/lib/gpulse-agent
      - /etc/passwd:/etc/passwd:ro
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

volumes:
  postgres:
  redis:
  agent:
