# The gateway in a container, with each session in a container beside it.
#
#   docker compose -f docker/compose.yaml up --build
#   docker compose -f docker/compose.yaml exec gateway cat /data/admin.key
#
# Or two replicas behind one URL, with PostgreSQL and an S3 server:
#
#   echo "SERVICE_PASSWORD=$(openssl rand -hex 16)" >> docker/.env
#   docker compose -f docker/compose.yaml --profile replicas up --build balancer
#   docker compose -f docker/compose.yaml exec replica cat /data/admin.key
name: moorage

x-gateway: &gateway
  build:
    context: ..
    dockerfile: docker/gateway.Dockerfile
  image: localhost/moorage
  restart: unless-stopped
  # Running turns get time to finish.
  stop_grace_period: 1m

x-keys: &keys
  ANTHROPIC_API_KEY:
  ANTHROPIC_BASE_URL:
  OPENAI_API_KEY:
  GEMINI_API_KEY:
  MOORAGE_API_KEY:

# Whoever has this socket controls the engine's host. Sessions never see it.
x-engine-socket: &engine-socket ${ENGINE_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

services:
  gateway:
    <<: *gateway
    ports:
      - 127.0.0.1:8420:8420
    environment: *keys
    volumes:
      - data:/data
      - ./gateway.toml:/etc/moorage/config.toml:ro
      - *engine-socket

  balancer:
    profiles: [replicas]
    image: docker.io/library/nginx:1.28
    restart: unless-stopped
    ports:
      - 127.0.0.1:8420:8420
    volumes:
      - ./balancer.conf:/etc/nginx/conf.d/default.conf:ro
    depends_on: [replica]

  replica:
    <<: *gateway
    profiles: [replicas]
    scale: 2
    environment:
      <<: *keys
      SERVICE_PASSWORD:
    volumes:
      # With one data directory and one engine, a replica can adopt the other's containers.
      - replicas:/data
      - ./replica.toml:/etc/moorage/config.toml:ro
      - *engine-socket
    depends_on:
      postgres:
        condition: service_healthy
      bucket:
        condition: service_completed_successfully

  postgres:
    profiles: [replicas]
    image: docker.io/library/postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: moorage
      POSTGRES_PASSWORD: ${SERVICE_PASSWORD:-}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1]
      interval: 2s
      start_period: 2m

  s3:
    profiles: [replicas]
    image: &seaweedfs docker.io/chrislusf/seaweedfs:4.18
    restart: unless-stopped
    environment:
      AWS_ACCESS_KEY_ID: moorage
      AWS_SECRET_ACCESS_KEY: ${SERVICE_PASSWORD:-}
    entrypoint: [sh, -ec]
    # Without a key, SeaweedFS serves everybody. Its other servers have no login, so they stay on loopback.
    command:
      - |
        : "$${AWS_SECRET_ACCESS_KEY:?set SERVICE_PASSWORD in docker/.env}"
        exec weed server -dir=/data -ip=127.0.0.1 -volume.max=0 -master.volumeSizeLimitMB=1024 \
          -s3 -s3.ip.bind=0.0.0.0 -s3.port.iceberg=0
    volumes:
      - s3:/data
    healthcheck:
      test: [CMD, curl, --silent, --fail, "http://127.0.0.1:8333/healthz"]
      interval: 2s
      start_period: 2m

  bucket:
    profiles: [replicas]
    image: *seaweedfs
    network_mode: service:s3
    entrypoint: [sh, -ec, "echo 's3.bucket.create -name moorage' | weed shell -master 127.0.0.1:9333"]
    depends_on:
      s3:
        condition: service_healthy

volumes:
  data:
    # `data_volume` in gateway.toml
    name: moorage-data
  replicas:
    # `data_volume` in replica.toml
    name: moorage-replicas
  postgres:
  s3:
