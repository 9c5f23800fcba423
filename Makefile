# Each target does its own set-up, given Rust. PG_BIN picks the PostgreSQL binaries to use.
.PHONY: demo test test-containers bench prerequisites

demo: prerequisites
	cargo run --locked --quiet -- demo

test: prerequisites
	@scripts/python-tools
	@scripts/browser
	cargo test --locked --all-features

test-containers: prerequisites
	scripts/test-containers

bench: prerequisites
	cargo bench --locked --bench '*'

prerequisites:
	@scripts/prerequisites
