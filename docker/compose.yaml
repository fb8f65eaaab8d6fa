# The gateway in a container, with each session in a container beside it.
#
#   docker compose -f docker/compose.yaml up --build
#   docker compose -f docker/compose.yaml exec gateway cat /data/admin.key
name: moorage

services:
  gateway:
    build:
      context: ..
      dockerfile: docker/gateway.Dockerfile
    image: localhost/moorage
    restart: unless-stopped
    # Running turns get time to finish.
    stop_grace_period: 1m
    ports:
      - 127.0.0.1:8420:8420
    environment:
      - ANTHROPIC_API_KEY
      - ANTHROPIC_BASE_URL
      - OPENAI_API_KEY
      - GEMINI_API_KEY
      - MOORAGE_API_KEY
    volumes:
      - data:/data
      - ./gateway.toml:/etc/moorage/config.toml:ro
      # Whoever has this socket controls the engine's host. Sessions never see it.
      - ${ENGINE_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock

volumes:
  data:
    # `data_volume` in gateway.toml
    name: moorage-data
