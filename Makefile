# Each target does its own set-up, given Rust. PG_BIN picks the PostgreSQL binaries to use, and SUITE filters the tests.
.PHONY: demo test test-containers test-versions bench prerequisites

demo: prerequisites
	cargo run --locked --quiet -- demo

test: prerequisites
	@scripts/python-tools
	@scripts/need chromedriver chromium chromium-driver fonts-dejavu-core
	@scripts/need pgbouncer pgbouncer
	@scripts/wal2json
	@scripts/postgres 15 >/dev/null # the tests of upgrades open a cluster of that version
	cargo test --locked --all-features --lib --config profile.dev.package.walback.opt-level=0
	bin=$${PG_BIN:-$$(scripts/postgres)} && PG_BIN=$$bin cargo test --locked --all-features --test layers --test suite --test scenarios -- $(SUITE)
	cargo test --locked --all-features --doc

test-containers: prerequisites
	scripts/test-containers

test-versions: prerequisites
	scripts/test-versions

bench: prerequisites
	cargo bench --locked

prerequisites:
	@scripts/prerequisites
