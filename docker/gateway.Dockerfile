# The gateway's own image, which compose.yaml builds. Its context is the repository's top.

ARG BUILDER=docker.io/library/rust:1.95-bookworm
ARG BASE=docker.io/library/debian:bookworm-slim

FROM ${BUILDER} AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --profile dist --all-features

FROM ${BASE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/dist/moorage /usr/local/bin/
# For Kubernetes, whose pods copy their agent out of this image: --build-arg AGENTS="claude-code"
ARG AGENTS=
RUN for agent in ${AGENTS}; do moorage install "$agent" --data-dir /opt/moorage || exit; done \
    && mkdir -p /opt/moorage/agents && chmod -R a+rX /opt/moorage
COPY docker/gateway.toml /etc/moorage/config.toml
ENV MOORAGE_CONFIG=/etc/moorage/config.toml MOORAGE_DATA_DIR=/data MOORAGE_LISTEN=0.0.0.0:8420
EXPOSE 8420
ENTRYPOINT ["moorage"]
CMD ["serve"]
