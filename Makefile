# `make run` serves; pass it options with ARGS="--listen 127.0.0.1:9000".
# `make test ARGS=sandbox` runs the tests whose names hold that word.

.PHONY: run build dist test test-postgres test-install test-kubernetes test-model bench faults lint

# What `make test` repeats on PostgreSQL, for the statements that tests/core does not reach. These need no engine.
ON_POSTGRES = openai::conversations openai::files openai::webhooks fleet::costs checkpoints::faults

# Tests spend part of their time waiting, so one more than there are cores runs at a time.
test test-postgres: export RUST_TEST_THREADS ?= $(shell echo $$(($$(nproc) + 1)))

run: build
	@command -v bwrap >/dev/null || scripts/packages bwrap:bubblewrap || echo "Going on: Docker or Podman will do too."
	cargo run --quiet --release --locked -- serve $(ARGS)

build:
	@scripts/toolchain
	cargo build --release --locked

dist:
	scripts/dist

test:
	scripts/prepared cargo test --locked --all-features --lib --test '*' $(ARGS)
ifeq ($(ARGS),)
	MOORAGE_TEST_DATABASE=postgres cargo test --locked --all-features --test core
	MOORAGE_TEST_DATABASE=postgres cargo test --locked --all-features --test it -- $(ON_POSTGRES)
endif

test-postgres:
	MOORAGE_TEST_DATABASE=postgres scripts/prepared cargo test --locked --all-features --test '*' $(ARGS)

test-install: dist
	tests/install/run

test-kubernetes:
	scripts/prepared --cluster cargo test --locked --all-features --test it sandbox::kubernetes -- --ignored $(ARGS)

test-model:
	tests/model/prepare
	MOORAGE_TEST_PATIENCE=30m scripts/prepared cargo test --locked --all-features --test it real_model -- --ignored --test-threads 1 $(ARGS)

bench:
	scripts/last-release
	scripts/prepared cargo bench --locked --profile dist --all-features --bench gateway $(ARGS)

faults:
	MOORAGE_FAULT_TURNS=200 MOORAGE_REPLICA_FAULT_TURNS=2000 \
		scripts/prepared cargo test --locked --all-features --test it faults -- --nocapture

lint:
	scripts/lint
