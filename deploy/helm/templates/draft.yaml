{{- if .Values.draft.model }}
{{- $labels := include "tandem.labels" (list . "draft") }}
{{- $pod := dict "root" . "component" "draft" "key" "draft" "own" .Values.draft "source" .Values.draft "secrets" (list "cluster") "gpus" 1 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .Release.Name }}-draft
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.draft.replicas }}
  serviceName: {{ .Release.Name }}-draft
  podManagementPolicy: Parallel
  {{- include "tandem.claims" $pod | nindent 2 }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata: {{- include "tandem.podMetadata" $pod | nindent 6 }}
    spec:
      {{- include "tandem.pod" $pod | nindent 6 }}
      containers:
        - name: draft
          image: {{ .Values.workers.image | quote }}
          command: [tandem-worker]
          args:
            - --port=50061
            {{- include "tandem.flags" $pod | nindent 12 }}
          ports:
            - {name: worker, containerPort: 50061}
            - {name: admin, containerPort: 9090}
          {{- include "tandem.container" $pod | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-draft
  labels: {{- $labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: worker, port: 50061}
{{- end }}
