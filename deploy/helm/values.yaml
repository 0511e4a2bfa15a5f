# A hub name, or the absolute path of a folder in a volume, such as /models/NAME in modelClaim.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# The commit of a hub model, which every pod loads. It is required, since a branch can move between
# one pod's start and the next's. To find it: git ls-remote https://huggingface.co/MODEL main
revision: ""
# A PersistentVolumeClaim that all pods mount at /models, so that a model is downloaded only once.
# Without one, each worker pod has a claim of its own: see workers.storage.
modelClaim: ""
# How long SIGTERM waits for running requests.
drainSeconds: 300
# As in a pod: [{name: SECRET}].
imagePullSecrets: []
# Variables for every container, such as HF_ENDPOINT. Each is a value, or {valueFrom: ...}.
env: {}

# Names of Secrets. Each is optional. Running pods take up changes to all but huggingFace.
secrets:
  # With tls.crt and tls.key: TLS on both public ports.
  tls: ""
  # With tls.crt, tls.key and ca.crt, for the name "tandem": mutual TLS inside the cluster.
  cluster: ""
  # With keys: an API key on each line.
  apiKeys: ""
  # With keys: those that may change adapters and weights. It needs --updates-dir in router.flags.
  adminKeys: ""
  # With token: for gated models.
  huggingFace: ""

# Each of router, workers and draft also takes:
#   env                          As above, for its containers alone
#   podAnnotations, podLabels    For its pods' metadata
#   resources, volumeMounts      As in a container
#   affinity, nodeSelector, priorityClassName, runtimeClassName, serviceAccountName, tolerations,
#   topologySpreadConstraints, volumes
#                                As in a pod

router:
  image: tandem-router:0.1.0
  replicas: 2
  serviceType: ClusterIP
  # More flags, such as --draft=ngram.
  flags: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
    # The router takes its budget for requests from this.
    limits: {memory: 1Gi}

workers:
  image: tandem-worker:0.1.0
  replicas: 2
  # A replica is hosts * ranksPerHost ranks, with a pod for each host.
  hosts: 1
  ranksPerHost: 1
  # Pipeline stages, which each hold a run of the layers on an equal share of those ranks. With as
  # many as hosts, tensor parallelism stays inside each host.
  stages: 1
  # cuda or cpu. With cuda, a pod asks for one gpuResource for each of its ranks.
  device: cuda
  gpuResource: nvidia.com/gpu
  # Whether ranks get IPC_LOCK, which NCCL needs for RDMA: true, false, or auto for GPUs on several
  # hosts. Ask for the devices themselves in resources or podAnnotations, as your cluster wants.
  rdma: auto
  flags: []
  # How long downloading, hashing and loading may take. Routers that see the weights hash them too.
  startupSeconds: 3600
  # Each pod's claim for /models, unless there is a modelClaim. It outlives the pod and the release.
  # An empty className is the cluster's default.
  storage: {size: 100Gi, className: ""}

# Workers for a small draft model, from workers.image. A DSpark drafter goes in workers.flags instead.
draft:
  model: ""
  revision: ""
  replicas: 1
  device: cpu
  gpuResource: nvidia.com/gpu
  flags: []
  storage: {size: 20Gi, className: ""}

networkPolicy:
  enabled: true
  # Peers that may call the routers. None means everyone.
  clients: []
  # The same for probes' and metrics' port.
  monitors: []

# For the Prometheus Operator. `labels` are those by which your Prometheus selects its monitors.
serviceMonitor:
  enabled: false
  labels: {}
  interval: 15s

# A ConfigMap with dashboards/tandem.json. `labels` are those that Grafana's sidecar looks for.
dashboard:
  enabled: false
  labels: {grafana_dashboard: "1"}
