# GLM-5.2 in FP8 on two hosts of eight 80 GB GPUs: a pipeline stage of 8 ranks on each host.
# Add `revision`, the images, and your cluster's RDMA devices.
model: zai-org/GLM-5.2-FP8

workers:
  replicas: 1
  hosts: 2
  ranksPerHost: 8
  stages: 2
  # Without it the context is cut to each replica's own cache, and replicas could differ in it.
  flags: [--context=131072]
  # Enough to download 750 GB at 70 MB/s, and then to load it.
  startupSeconds: 14400
  storage: {size: 1Ti}
  env:
    # NCCL's ranks find each other over the pod network, whatever other interfaces a pod has.
    NCCL_SOCKET_IFNAME: eth0
    # The log then says whether NCCL uses RDMA (NET/IB) or TCP (NET/Socket).
    NCCL_DEBUG: INFO
    NCCL_DEBUG_SUBSYS: INIT,NET
  resources:
    requests: {cpu: "32", memory: 256Gi}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
