{{- /* Refuses values that values.schema.json lets through, but whose pods would not serve. */}}

{{- range $prefix, $source := dict "" .Values "draft." .Values.draft }}
{{- if hasPrefix "/" $source.model }}
{{- if $source.revision }}
{{- fail (printf "%srevision is for hub models, but %smodel is the path %s; leave it out" $prefix $prefix $source.model) }}
{{- end }}
{{- if and (hasPrefix "/models/" $source.model) (not $.Values.modelClaim) }}
{{- fail (printf "%smodel is %s, but /models starts empty; name the claim that holds it in modelClaim" $prefix $source.model) }}
{{- end }}
{{- else if and $source.model (not (regexMatch "^[0-9a-f]{40}$" $source.revision)) }}
{{- $repository := splitList ":" $source.model | first }}
{{- fail (printf "%srevision is %q, but must be a commit of 40 digits, so that all pods load the same files; find one with: git ls-remote https://huggingface.co/%s %s" $prefix $source.revision $repository ($source.revision | default "main")) }}
{{- end }}
{{- end }}

{{- range $key := list "router" "workers" "draft" }}
{{- $prefix := ternary "draft." "" (eq $key "draft") }}
{{- $settings := dict
  "--model" (print $prefix "model")
  "--revision" (print $prefix "revision")
  "--device" (print $key ".device")
  "--tensor-parallel" "workers.hosts and workers.ranksPerHost"
  "--pipeline-parallel" "workers.stages"
  "--drain-seconds" "drainSeconds" }}
{{- range (get $.Values $key).flags }}
{{- $flag := splitList "=" . | first }}
{{- with get $settings $flag }}
{{- fail (printf "%s.flags has %s, which the chart gives; set %s instead" $key $flag .) }}
{{- end }}
{{- end }}
{{- end }}

{{- with .Values.workers }}
{{- $ranks := mul .hosts .ranksPerHost }}
{{- if mod $ranks .stages }}
{{- fail (printf "workers.stages is %d, but must divide workers.hosts * workers.ranksPerHost, which is %d; for a stage on each host, set it to %d" (int .stages) $ranks (int .hosts)) }}
{{- end }}
{{- end }}

{{- $updates := contains "--updates-dir" (join " " .Values.router.flags) }}
{{- if and .Values.secrets.adminKeys (not $updates) }}
{{- fail "secrets.adminKeys is set, but allows nothing without --updates-dir in router.flags" }}
{{- end }}
{{- if and $updates .Values.secrets.apiKeys (not .Values.secrets.adminKeys) }}
{{- fail "router.flags has --updates-dir, so with secrets.apiKeys it needs secrets.adminKeys too" }}
{{- end }}
