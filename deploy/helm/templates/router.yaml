{{- $labels := include "tandem.labels" (list . "router") }}
{{- $pod := dict "root" . "component" "router" "key" "router" "own" .Values.router "source" .Values "secrets" (list "tls" "cluster" "apiKeys" "adminKeys") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-router
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.router.replicas }}
  # A router is ready only once a replica is, so a rollout waits for images, volumes and weights.
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds 600 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata: {{- include "tandem.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "tandem.pod" $pod | nindent 6 }}
      containers:
        - name: router
          image: {{ .Values.router.image | quote }}
          command: [tandem-router]
          args:
            - --port=50051
            - --http-port=8000
            - --workers=dns:///{{ .Release.Name }}-replicas:50061
            {{- if .Values.draft.model }}
            - --draft-workers=dns:///{{ .Release.Name }}-draft:50061
            {{- end }}
            {{- if .Values.secrets.tls }}
            - --tls-cert=/secrets/tls/tls.crt
            - --tls-key=/secrets/tls/tls.key
            {{- end }}
            {{- if .Values.secrets.apiKeys }}
            - --api-keys-file=/secrets/api-keys/keys
            {{- end }}
            {{- if .Values.secrets.adminKeys }}
            - --admin-keys-file=/secrets/admin-keys/keys
            {{- end }}
            {{- include "tandem.flags" $pod | nindent 12 }}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9090}
          # It refuses requests from SIGTERM on, so the Service must have dropped it by then.
          lifecycle:
            preStop: {sleep: {seconds: 5}}
          {{- include "tandem.container" $pod | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- $labels | nindent 4 }}
spec:
  type: {{ .Values.router.serviceType }}
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
