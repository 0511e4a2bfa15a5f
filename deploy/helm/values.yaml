# A hub name, or a folder under /models.
model: HuggingFaceTB/SmolLM2-135M-Instruct
# A PersistentVolumeClaim for /models, which also takes downloads. Without one, each pod downloads.
modelClaim: ""
# How long SIGTERM waits for running requests.
drainSeconds: 300

# Names of Secrets. Each is optional.
secrets:
  # With tls.crt and tls.key: TLS on both public ports.
  tls: ""
  # With tls.crt, tls.key and ca.crt, for the name "tandem": mutual TLS inside the cluster.
  cluster: ""
  # With keys: an API key on each line.
  apiKeys: ""
  # With token: for gated models.
  huggingFace: ""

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
  # A replica is hosts * ranksPerHost ranks, with a pod for each host and a GPU for each rank.
  hosts: 1
  ranksPerHost: 1
  flags: []
  # How long downloading, hashing and loading may take. Routers that see the weights hash them too.
  startupSeconds: 3600
  resources:
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations: []

# Workers for a small draft model. A DSpark drafter goes in workers.flags instead.
draft:
  model: ""
  replicas: 1
  flags: []
  resources: {}

networkPolicy:
  enabled: true
  # Peers that may call the routers. None means everyone.
  clients: []
  # The same for probes' and metrics' port.
  monitors: []
