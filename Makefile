# Each target does its own set-up, given Rust. PG_BIN picks the PostgreSQL binaries to use.
.PHONY: demo test bench prerequisites

demo: prerequisites
	cargo run --locked --quiet -- demo

test: prerequisites
	@scripts/migration-tools
	@scripts/browser
	cargo test --locked

bench: prerequisites
	cargo bench --locked --bench '*'

prerequisites:
	@scripts/prerequisites
