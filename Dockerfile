# The runtime's C library must be at least as new as the builder's, and its pg_dump as new as the source: Debian 13 has
# 17, and RUNTIME_IMAGE=postgres:18 gives 18.
ARG BUILDER_IMAGE=rust:1-trixie
ARG RUNTIME_IMAGE=debian:trixie-slim

FROM ${BUILDER_IMAGE} AS builder
WORKDIR /src
COPY . .
# A builder that has walback already is taken at its word, so that a pipeline need compile only once.
RUN test -x /usr/local/bin/walback || cargo install --locked --path . --root /usr/local

FROM ${RUNTIME_IMAGE}
RUN if ! command -v pg_dump || ! test -e /etc/ssl/certs/ca-certificates.crt; then \
        apt-get update && \
        apt-get install -y --no-install-recommends ca-certificates $(command -v pg_dump >/dev/null || echo postgresql-client) && \
        rm -rf /var/lib/apt/lists/*; \
    fi && \
    useradd --uid 7654 --user-group --home-dir /var/lib/walback --shell /usr/sbin/nologin walback && \
    install -d -o walback -g walback -m 700 /var/lib/walback
COPY --from=builder /usr/local/bin/walback /usr/local/bin/
# How far the port reaches is chosen where it is published.
ENV WALBACK_DATA_DIR=/var/lib/walback WALBACK_LISTEN=0.0.0.0:7654 WALBACK_ALLOW_PLAIN_HTTP=1
USER 7654:7654
WORKDIR /var/lib/walback
VOLUME /var/lib/walback
EXPOSE 7654
STOPSIGNAL SIGTERM
# The first start copies every table before it listens.
HEALTHCHECK --interval=5s --timeout=10s --start-period=30m CMD ["walback", "ready"]
ENTRYPOINT ["walback"]
CMD ["serve"]
