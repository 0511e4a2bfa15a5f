# Qwen3-8B in bfloat16 on one GPU of 24 GB or more. Add `revision` and the images.
model: Qwen/Qwen3-8B

workers:
  replicas: 1
  # What a card of 24 GB has room for. One of 40 GB or more can serve the model's 40,960.
  flags: [--context=24576]
  storage: {size: 50Gi}
  resources:
    requests: {cpu: "4", memory: 16Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
