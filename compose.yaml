# docker compose up --detach                  the database, the web app and a CPU worker
# docker compose --profile gpu up --detach    and a worker for every GPU
#
# The database is reached through a socket in a volume, so it needs no password, and only the web app has a network.

x-settings: &settings
  PASSLENS_DATABASE: postgresql:///passlens?host=/sockets&user=passlens
  # Taken from the shell or from .env, where set.
  PASSLENS_MAX_UPLOAD:
  PASSLENS_MAX_UNPACKED:
  PASSLENS_MAX_INSTRUCTIONS:
  PASSLENS_MAX_NESTING:
  PASSLENS_MAX_MEMORY:
  PASSLENS_MAX_TIME:
  PASSLENS_MAX_KERNEL_TIME:
  PASSLENS_MAX_ITERATIONS:

x-passlens: &passlens
  build:
    context: .
    target: cpu
  environment: *settings
  volumes:
    - runs:/data
    - sockets:/sockets
  depends_on:
    database:
      condition: service_healthy
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker: &worker
  <<: *passlens
  network_mode: none
  # The image's check asks the web app. Workers are on its queue page.
  healthcheck:
    disable: true

services:
  database:
    image: postgres:18
    environment:
      POSTGRES_USER: passlens
      POSTGRES_HOST_AUTH_METHOD: trust
    volumes:
      # The cluster is in 18/docker there. The image refuses to start if it finds an older one at the volume's root;
      # docs/deployment.md has the upgrade.
      - database:/var/lib/postgresql
      - sockets:/var/run/postgresql
    network_mode: none
    healthcheck:
      # Over TCP, since the image first runs a server for its setup that has only the socket.
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "passlens"]
      interval: 2s
      retries: 30
    restart: unless-stopped

  web:
    <<: *passlens
    environment:
      <<: *settings
      PASSLENS_TOKEN:
      PASSLENS_URL:
    ports:
      - "${PASSLENS_PUBLISH:-127.0.0.1:8765}:8765"

  worker:
    <<: *worker
    command: ["worker", "--device", "cpu"]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      target: cuda
    command: ["worker", "--device", "cuda", "--workers", "0"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  database:
  runs:
  sockets:
