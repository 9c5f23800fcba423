"""Proves over HTTP that a migration can be taken back.

docker build --tag walback .
pip install -r examples/python/requirements.txt
pytest examples/python
"""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psycopg
import pytest
import requests
from testcontainers.core.container import DockerContainer
from testcontainers.core.network import Network


@dataclass
class Sandbox:
    database_url: str
    walback_url: str
    token: str

    def connect(self) -> psycopg.Connection[tuple[Any, ...]]:
        return psycopg.connect(self.database_url, autocommit=True, connect_timeout=5)

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> requests.Response:
        headers = {"Authorization": f"Bearer {self.token}"}
        reply = requests.request(method, self.walback_url + path, json=body, headers=headers, timeout=600)
        if not reply.ok:
            raise requests.HTTPError(reply.text, response=reply)
        return reply

    def mark(self) -> str:
        """A position that lies after all that has committed."""
        with self.connect() as connection:
            return str(connection.execute("select pg_current_wal_insert_lsn()").fetchall()[0][0])

    def undo(self, start: str, end: str) -> None:
        """Takes back what committed between two marks, or raises with the reason why it cannot."""
        # Ranges are inclusive, and the next commit could lie exactly at `end`.
        select = {"from_lsn": start, "to_lsn": end}
        plan = self.call("POST", "/v1/plans", {"kind": "undo", "select": select, "except": {"from_lsn": end}}).json()
        assert plan["outcome"] == "complete", plan["error"]
        self.call("POST", f"/v1/plans/{plan['id']}/execute?wait=true")


def wait_until(container: DockerContainer, probe: Callable[[], object]) -> None:
    deadline = time.monotonic() + 120
    while True:
        try:
            probe()
            return
        except (psycopg.OperationalError, requests.RequestException) as error:
            if time.monotonic() > deadline:
                raise TimeoutError(container.get_logs()) from error
            time.sleep(0.1)


def address(container: DockerContainer, port: int) -> str:
    return f"{container.get_container_host_ip()}:{container.get_exposed_port(port)}"


@pytest.fixture
def sandbox() -> Iterator[Sandbox]:
    password, token = secrets.token_hex(), secrets.token_hex()
    with Network() as network:
        postgres = (
            DockerContainer(os.environ.get("WALBACK_POSTGRES_IMAGE", "postgres:17"))
            .with_command("postgres -c wal_level=logical -c max_slot_wal_keep_size=10GB -c fsync=off")
            .with_env("POSTGRES_PASSWORD", password)
            .with_exposed_ports(5432)
            .with_network(network)
            .with_network_aliases("source")
        )
        walback = (
            DockerContainer(os.environ.get("WALBACK_IMAGE", "walback"))
            .with_command("serve --init")
            .with_env("WALBACK_SOURCE", f"postgres://postgres:{password}@source/postgres")
            .with_env("WALBACK_TOKEN", token)
            .with_exposed_ports(7654)
            .with_network(network)
        )
        with postgres:
            box = Sandbox(f"postgresql://postgres:{password}@{address(postgres, 5432)}/postgres", "", token)
            # The image logs "ready" for a first server that it then restarts. Only the second listens on TCP.
            wait_until(postgres, lambda: box.connect().close())
            with walback:
                box.walback_url = f"http://{address(walback, 7654)}"
                wait_until(walback, lambda: box.call("GET", "/readyz"))
                yield box


def test_a_dropped_column_comes_back_and_later_writes_stay(sandbox: Sandbox) -> None:
    with sandbox.connect() as db:
        db.execute("create table customer (id int primary key, email text, visits int)")
        db.execute("insert into customer values (1, 'ada@example.com', 0)")

        start = sandbox.mark()
        db.execute("alter table customer drop column email")  # Or run your tool against sandbox.database_url.
        end = sandbox.mark()
        db.execute("update customer set visits = 1")
        sandbox.undo(start, end)

        assert db.execute("select email, visits from customer").fetchall() == [("ada@example.com", 1)]
