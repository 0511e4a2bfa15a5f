{{- /* A pod that goes takes its whole replica along, so each budget counts single pods. */}}
{{- range list "router" "worker" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- include "tandem.labels" (list $ .) | nindent 4 }}
spec:
  {{- if eq . "router" }}
  maxUnavailable: 1
  {{- else }}
  minAvailable: {{ max 0 (sub (mul $.Values.workers.replicas $.Values.workers.hosts) 1) }}
  {{- end }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "tandem.labels" (list $ .) | nindent 6 }}
{{- end }}
