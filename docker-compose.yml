# A fleet on one host. It has no default password, token or signing key: docs/deployment.md makes them in three commands.

x-environment: &environment
  # The password travels apart from the URL, so that it may hold any character.
  LOOPWRIGHT_DATABASE_URL: postgresql://loopwright@postgres:5432/loopwright
  PGPASSWORD: &password ${POSTGRES_PASSWORD:?put a password in .env, as docs/deployment.md shows}
  LOOPWRIGHT_LOG_FORMAT: json

x-loopwright: &loopwright
  build: {context: ., target: cpu}
  environment: *environment
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    migrate: {condition: service_completed_successfully}

x-worker: &worker
  <<: *loopwright
  restart: unless-stopped
  stop_grace_period: 30s
  environment:
    <<: *environment
    LOOPWRIGHT_SIGNING_KEY: /keys/signing.key
    LOOPWRIGHT_LOCK_FOLDER: /locks
    LOOPWRIGHT_HEALTH_FILE: /tmp/healthy
  volumes: ["keys:/keys:ro", "locks:/locks"]
  healthcheck:
    test: [CMD, sh, -c, 'find "$$LOOPWRIGHT_HEALTH_FILE" -mmin -2 | grep -q .']
    interval: 10s
    start_period: 60s

services:
  postgres:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: loopwright
      POSTGRES_DB: loopwright
      POSTGRES_PASSWORD: *password
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      # Over TCP, since the server that first sets up the data answers on its socket too.
      test: [CMD, pg_isready, --host, 127.0.0.1, --port, "5432", --username, loopwright]
      interval: 2s
      retries: 60

  migrate:
    <<: *loopwright
    command: [loopwright, migrate]
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck: {disable: true}

  api:
    <<: *loopwright
    command: [loopwright, serve, --host, 0.0.0.0, --port, "8470", --workers, "0"]
    restart: unless-stopped
    ports: ["${LOOPWRIGHT_PUBLISH:-127.0.0.1:8470}:8470"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import http.client
          api = http.client.HTTPConnection("127.0.0.1", 8470)
          api.request("GET", "/readyz")
          exit(api.getresponse().status != 200)
      interval: 10s
      start_period: 30s

  # docker compose up --scale worker=3
  worker:
    <<: *worker
    command: [loopwright, worker, --target, cpu]

  # docker compose --profile gpu up
  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build: {context: ., target: gpu}
    command: [loopwright, worker, --target, cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

  # docker compose run --rm admin loopwright token list
  admin:
    <<: *loopwright
    profiles: [admin]
    command: [loopwright, --help]
    volumes: ["keys:/keys"]
    healthcheck: {disable: true}

volumes:
  database:
  keys:
  locks:
    # One for the whole host, whatever the project: its workers take turns through it.
    name: loopwright-locks
