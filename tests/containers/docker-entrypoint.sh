#!/bin/sh
# Behaves as the official postgres image does where it matters to us: the POSTGRES_* variables, the scripts in
# /docker-entrypoint-initdb.d, and a first server that says "ready", on its socket only, and is then restarted.
set -eu

case "${1:--}" in -*) set -- postgres "$@" ;; esac
[ "$1" = postgres ] || exec "$@"
if [ "$(id -u)" -eq 0 ]; then
    install -d -o postgres -g postgres -m 700 "$PGDATA"
    exec setpriv --reuid postgres --regid postgres --init-groups "$0" "$@"
fi
if [ ! -s "$PGDATA/PG_VERSION" ]; then
    user=${POSTGRES_USER:-postgres}
    database=${POSTGRES_DB:-$user}
    printf '%s\n' "${POSTGRES_PASSWORD:?}" |
        initdb --no-sync -E UTF8 -U "$user" --pwfile /dev/stdin --auth-local trust --auth-host scram-sha-256
    echo "host all all all scram-sha-256" >>"$PGDATA/pg_hba.conf"
    echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
    pg_ctl start -o "-c listen_addresses=''"
    [ "$database" = postgres ] || createdb -U "$user" "$database"
    for script in /docker-entrypoint-initdb.d/*.sql; do
        [ ! -e "$script" ] || psql -v ON_ERROR_STOP=1 -U "$user" -d "$database" -f "$script"
    done
    # Long enough for whoever believed that server to trip over it.
    sleep 2
    pg_ctl stop
fi
exec "$@"
