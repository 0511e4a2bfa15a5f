{{- if .Values.draft.model }}
{{- $labels := include "tandem.labels" (list . "draft") }}
{{- $shared := dict "root" . "secrets" (list "cluster") "startupSeconds" .Values.workers.startupSeconds }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-draft
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ .Values.draft.replicas }}
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      {{- include "tandem.pod" $shared | nindent 6 }}
      nodeSelector: {{ toJson .Values.workers.nodeSelector }}
      tolerations: {{ toJson .Values.workers.tolerations }}
      containers:
        - name: draft
          image: {{ .Values.workers.image | quote }}
          command: [tandem-worker]
          args:
            - {{ printf "--model=%s" .Values.draft.model | quote }}
            - --port=50061
            {{- include "tandem.flags" . | nindent 12 }}
            {{- range .Values.draft.flags }}
            - {{ . | quote }}
            {{- end }}
          ports:
            - {name: worker, containerPort: 50061}
            - {name: admin, containerPort: 9090}
          resources: {{ toJson .Values.draft.resources }}
          {{- include "tandem.container" $shared | nindent 10 }}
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
