# PostgreSQL, Temporal, Temporal UI, Perdure's workers and its HTTP API. See docs/cluster.md.
name: perdure

x-perdure: &perdure
  build: .
  init: true
  restart: unless-stopped
  # Provider API keys, PERDURE_ENCRYPTION_KEY and OpenTelemetry settings.
  env_file:
    - path: deploy/.env
      required: false
  volumes:
    # Steps use the flow directory's path at the start of the run, so every container mounts it at the same path.
    - ${PERDURE_FLOWS:-./examples}:/flows
  depends_on:
    postgres: {condition: service_healthy}
    temporal-namespace: {condition: service_completed_successfully}

x-cluster: &cluster
  PERDURE_DATABASE_URL: postgresql://perdure:${POSTGRES_PASSWORD:-}@postgres/perdure
  TEMPORAL_ADDRESS: temporal:7233

x-healthcheck: &healthcheck
  interval: 5s
  timeout: 5s
  retries: 12
  start_period: 60s

services:
  postgres:
    image: postgres:16
    restart: unless-stopped
    command: [postgres, -c, max_connections=400]
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?put it in .env, as docs/cluster.md shows}
    volumes:
      - postgres:/var/lib/postgresql/data
    ports:
      - 127.0.0.1:${POSTGRES_PORT:-5432}:5432
    healthcheck:
      <<: *healthcheck
      # Over TCP, since the server that sets up a new volume listens only on a Unix socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, perdure]

  temporal-schema:
    image: &admin-tools temporalio/admin-tools:1.31.0
    entrypoint: [/bin/sh, /temporal-schema.sh]
    environment:
      SQL_PASSWORD: *password
    volumes:
      - ./deploy/temporal-schema.sh:/temporal-schema.sh:ro
    depends_on:
      postgres: {condition: service_healthy}

  temporal:
    image: temporalio/server:1.31.0
    restart: unless-stopped
    environment:
      DB: postgres12
      DB_PORT: "5432"
      POSTGRES_SEEDS: postgres
      POSTGRES_USER: perdure
      POSTGRES_PWD: *password
      BIND_ON_IP: 0.0.0.0
      NUM_HISTORY_SHARDS: "64" # Fixed once the database exists.
      DYNAMIC_CONFIG_FILE_PATH: /etc/temporal/perdure.yaml
      LOG_LEVEL: warn
    volumes:
      - ./deploy/temporal.yaml:/etc/temporal/perdure.yaml:ro
    ports:
      - 127.0.0.1:${TEMPORAL_PORT:-7233}:7233
    healthcheck:
      <<: *healthcheck
      test: [CMD, nc, -z, localhost, "7233"]
    depends_on:
      temporal-schema: {condition: service_completed_successfully}

  temporal-namespace:
    image: *admin-tools
    entrypoint: [/bin/sh, /temporal-namespace.sh]
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    volumes:
      - ./deploy/temporal-namespace.sh:/temporal-namespace.sh:ro
    depends_on:
      temporal: {condition: service_healthy}

  temporal-ui:
    image: temporalio/ui:2.49.1
    restart: unless-stopped
    environment:
      TEMPORAL_ADDRESS: temporal:7233
    ports:
      - 127.0.0.1:${TEMPORAL_UI_PORT:-8233}:8080
    depends_on:
      temporal: {condition: service_healthy}

  worker:
    <<: *perdure
    command: [worker, --grace, "30", --metrics, "0.0.0.0:9464"]
    environment: *cluster
    deploy:
      replicas: ${PERDURE_WORKERS:-3}
    stop_grace_period: 45s
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as u; assert b'temporal_num_pollers' in u.urlopen('http://127.0.0.1:9464/metrics').read()"]

  serve:
    <<: *perdure
    command: [serve, /flows, --host, 0.0.0.0, --port, "8700"]
    environment:
      <<: *cluster
      PERDURE_TOKEN: ${PERDURE_TOKEN:?put it in .env, as docs/cluster.md shows}
      PERDURE_TEMPORAL_UI: http://127.0.0.1:${TEMPORAL_UI_PORT:-8233}
    ports:
      - 127.0.0.1:${PERDURE_PORT:-8700}:8700
    healthcheck:
      <<: *healthcheck
      test: [CMD, python, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8700/readyz')"]

volumes:
  postgres:
