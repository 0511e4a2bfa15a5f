# A router and two CPU replicas: docker compose -f deploy/compose.yaml up --build
# The router finds the workers by DNS, so `--scale worker=N` works while it runs.
name: tandem

services:
  router:
    build: {context: .., dockerfile: deploy/docker/router.Dockerfile}
    command:
      - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --workers=dns:///worker:50061
    environment: [HF_TOKEN]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
    volumes: ["models:/models"]
    restart: unless-stopped
    stop_grace_period: 310s
    # So that it stops first, and has workers to finish its requests.
    depends_on: [worker]

  worker:
    build: {context: .., dockerfile: deploy/docker/worker.Dockerfile, args: {CUDA: "0"}}
    command:
      - --model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --host=0.0.0.0
      - --port=50061
      - --threads=${THREADS:-2}
    environment: [HF_TOKEN]
    volumes: ["models:/models"]
    restart: unless-stopped
    stop_grace_period: 310s
    deploy: {replicas: 2}

volumes:
  models:
