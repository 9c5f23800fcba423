# A source, an empty recovery target and walback. docs/deploying.md lists the variables.

x-postgres: &postgres
  image: ${WALBACK_POSTGRES_IMAGE:-postgres:17}
  # A server makes up its password at its first start, and leaves it in a volume that walback can read.
  # A minor release that is too old for output_plugin_libraries would not start with it.
  entrypoint:
    - sh
    - -ec
    - |
      if [ -z "$$POSTGRES_PASSWORD" ] && [ -s /secrets/password ]; then
        POSTGRES_PASSWORD=$$(cat /secrets/password)
      elif [ -z "$$POSTGRES_PASSWORD" ] && [ -s "$$PGDATA/PG_VERSION" ]; then
        echo "This server is older than its password volume. Start it once with its password in POSTGRES_PASSWORD." >&2
        exit 1
      elif [ -z "$$POSTGRES_PASSWORD" ]; then
        POSTGRES_PASSWORD=$$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
      fi
      export POSTGRES_PASSWORD
      install -m 600 /dev/null /secrets/password
      install -m 600 -o 7654 /dev/null /secrets/pgpass
      printf '%s\n' "$$POSTGRES_PASSWORD" >/secrets/password
      sed 's/[\:]/\\&/g; s/^/*:*:*:postgres:/' /secrets/password >/secrets/pgpass
      if postgres --describe-config | grep -q ^output_plugin_libraries; then
        set -- "$$@" -c output_plugin_libraries=pgoutput,test_decoding,wal2json
      fi
      exec docker-entrypoint.sh "$$@"
    - sh
  command: [postgres, -c, wal_level=logical, -c, max_slot_wal_keep_size=10GB]
  environment:
    POSTGRES_PASSWORD:
    POSTGRES_DB: app
    PGDATA: /var/lib/postgresql/data
  # Over TCP: the image's first server, which is restarted, answers only on its socket.
  healthcheck:
    test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
    interval: 1s
    retries: 120
  restart: unless-stopped

services:
  source:
    <<: *postgres
    ports: ["127.0.0.1:${SOURCE_PORT:-55432}:5432"]
    volumes: ["source:/var/lib/postgresql/data", "source-password:/secrets"]

  target:
    <<: *postgres
    ports: ["127.0.0.1:${TARGET_PORT:-55433}:5432"]
    volumes: ["target:/var/lib/postgresql/data", "target-password:/secrets"]

  walback:
    image: ${WALBACK_IMAGE:-walback}
    build:
      context: .
      # Passed on only if they are set.
      args: [BUILDER_IMAGE, RUNTIME_IMAGE]
    command: [serve, --init]
    environment:
      WALBACK_SOURCE: postgres://postgres@source/app
      PGPASSFILE: /secrets/source/pgpass
      WALBACK_NAMED_TARGET: recovery=host=target dbname=app user=postgres passfile=/secrets/target/pgpass
      WALBACK_TOKEN: ${WALBACK_TOKEN:-}
      WALBACK_PLUGIN:
    ports: ["127.0.0.1:${WALBACK_PORT:-7654}:7654"]
    volumes: ["journal:/var/lib/walback", "source-password:/secrets/source:ro", "target-password:/secrets/target:ro"]
    depends_on:
      source: { condition: service_healthy }
      target: { condition: service_healthy }
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    restart: unless-stopped

volumes:
  source:
  source-password:
  target:
  target-password:
  journal:
