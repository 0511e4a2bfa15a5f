{{- if .Values.networkPolicy.enabled }}
{{- range list "router" "worker" "draft" }}
{{- $labels := include "tandem.labels" (list $ .) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $labels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{ toJson $.Values.networkPolicy.monitors }}
      ports: [{port: admin}]
    {{- if eq . "router" }}
    - from: {{ toJson $.Values.networkPolicy.clients }}
      ports: [{port: grpc}, {port: http}]
    {{- else }}
    - from:
        - podSelector:
            matchLabels: {{- include "tandem.labels" (list $ "router") | nindent 14 }}
      ports: [{port: worker}]
    {{- end }}
    {{- if eq . "worker" }}
    # Ranks, and NCCL, open ports of their own choosing.
    - from:
        - podSelector:
            matchLabels: {{- $labels | nindent 14 }}
    {{- end }}
{{- end }}
{{- end }}
