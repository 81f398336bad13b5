# WORKERPOOL_API_KEY=... docker compose up cpu     (or cuda)
name: workerpool

x-server: &server
  init: true
  restart: unless-stopped
  stop_grace_period: 10m # A drain finishes the requests that were accepted.
  ports:
    - 127.0.0.1:8000:8000
  environment:
    WORKERPOOL_API_KEY: ${WORKERPOOL_API_KEY:?choose a key for the server}
  volumes:
    - cache:/cache
    - voices:/voices

services:
  cpu:
    <<: *server
    build: .
  cuda:
    <<: *server
    profiles: [cuda]
    build:
      context: .
      args:
        DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

volumes:
  cache:
  voices:
