# SmolLM2-1.7B on two CPU replicas. Add `revision` and the images.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct

workers:
  replicas: 2
  device: cpu
  storage: {size: 20Gi}
  # A worker takes its number of threads and the size of its cache from these limits.
  resources:
    limits: {cpu: "4", memory: 12Gi}
