{{- $labels := include "tandem.labels" (list . "worker") }}
{{- $workers := .Values.workers }}
{{- $rdma := $workers.rdma }}
{{- if eq (toString $rdma) "auto" }}
{{- $rdma = and (eq $workers.device "cuda") (gt (int $workers.hosts) 1) }}
{{- end }}
{{- $pod := dict "root" . "component" "worker" "key" "workers" "own" $workers "source" .Values "secrets" (list "cluster") "gpus" $workers.ranksPerHost "rdma" $rdma }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ .Release.Name }}-workers
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ $workers.replicas }}
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ $workers.hosts }}
    restartPolicy: RecreateGroupOnPodRestart
    {{- include "tandem.claims" $pod | nindent 4 }}
    workerTemplate:
      metadata: {{- include "tandem.podMetadata" $pod | nindent 8 }}
      spec:
        {{- include "tandem.pod" $pod | nindent 8 }}
        containers:
          - name: worker
            image: {{ $workers.image | quote }}
            {{- if $rdma }}
            # It starts as root only to hand IPC_LOCK on to the usual user.
            command: [setpriv, --reuid=10001, --inh-caps=+ipc_lock, --ambient-caps=+ipc_lock, tandem-ranks]
            {{- else }}
            command: [tandem-ranks]
            {{- end }}
            args:
              - $(LWS_WORKER_INDEX)
              - {{ $workers.ranksPerHost | quote }}
              - $(LWS_LEADER_ADDRESS)
              - "50070"
              - --port=50061
              - --pipeline-parallel={{ $workers.stages }}
              - --tensor-parallel={{ div (mul $workers.hosts $workers.ranksPerHost) $workers.stages }}
              {{- include "tandem.flags" $pod | nindent 14 }}
            ports:
              - {name: worker, containerPort: 50061, protocol: TCP}
              - {name: admin, containerPort: 9090, protocol: TCP}
            {{- include "tandem.container" $pod | nindent 12 }}
---
# Its addresses are those of the ready leaders, one for each replica.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-replicas
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector:
    {{- $labels | nindent 4 }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"
  ports:
    - {name: worker, port: 50061}
