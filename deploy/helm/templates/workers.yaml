{{- $labels := include "tandem.labels" (list . "worker") }}
{{- $workers := .Values.workers }}
{{- $shared := dict "root" . "secrets" (list "cluster") "startupSeconds" $workers.startupSeconds }}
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
    workerTemplate:
      metadata:
        labels: {{- $labels | nindent 10 }}
      spec:
        {{- include "tandem.pod" $shared | nindent 8 }}
        nodeSelector: {{ toJson $workers.nodeSelector }}
        tolerations: {{ toJson $workers.tolerations }}
        containers:
          - name: worker
            image: {{ $workers.image | quote }}
            command: [tandem-ranks]
            args:
              - $(LWS_WORKER_INDEX)
              - {{ $workers.ranksPerHost | quote }}
              - $(LWS_LEADER_ADDRESS)
              - "50070"
              - {{ printf "--model=%s" .Values.model | quote }}
              - --port=50061
              - --tensor-parallel={{ mul $workers.hosts $workers.ranksPerHost }}
              {{- include "tandem.flags" . | nindent 14 }}
              {{- range $workers.flags }}
              - {{ . | quote }}
              {{- end }}
            ports:
              - {name: worker, containerPort: 50061, protocol: TCP}
              - {name: admin, containerPort: 9090, protocol: TCP}
            resources: {{ toJson $workers.resources }}
            {{- include "tandem.container" $shared | nindent 12 }}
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
