# Each target does its own set-up, given Rust. PG_BIN picks the PostgreSQL binaries to use, and SUITE filters the tests.
.PHONY: demo test test-containers test-versions bench prerequisites

demo: prerequisites
	cargo run --locked --quiet -- demo

test: prerequisites
	@scripts/python-tools
	@scripts/need chromedriver chromium chromium-driver fonts-dejavu-core
	@scripts/need pgbouncer pgbouncer
	@scripts/wal2json
	cargo test --locked --all-features --lib --config profile.dev.package.walback.opt-level=0
	cargo test --locked --all-features --test suite -- $(SUITE)
	cargo test --locked --all-features --doc

test-containers: prerequisites
	scripts/test-containers

test-versions: prerequisites
	scripts/test-versions

bench: prerequisites
	cargo bench --locked

prerequisites:
	@scripts/prerequisites
