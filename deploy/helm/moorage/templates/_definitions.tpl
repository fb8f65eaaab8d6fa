{{- define "moorage.labels" -}}
app.kubernetes.io/name: moorage
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Not empty if a gateway keeps nothing of its own, so that several can run at once. */}}
{{- define "moorage.isStateless" -}}
{{- if and .Values.database.secret .Values.storage.secret -}}
true
{{- else if gt (int .Values.replicas) 1 -}}
{{- fail "several replicas need PostgreSQL and S3: set `database.secret` and `storage.secret`, or `replicas=1`" }}
{{- end }}
{{- end }}

{{- define "moorage.sessionsNamespace" -}}
{{- if eq .Values.sessions.namespace .Release.Namespace }}
{{- fail "`sessions.namespace` must not be the gateway's own namespace, which has its secrets" }}
{{- end }}
{{- .Values.sessions.namespace | default (printf "%s-sessions" .Release.Namespace) }}
{{- end }}

{{- define "moorage.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}

{{/* The user's `config`, laid over what the other values say. */}}
{{- define "moorage.config" -}}
{{- $given := fromToml .Values.config }}
{{- with $given.Error }}
{{- fail (printf "`config` is not TOML: %s" .) }}
{{- end }}
{{- if or $given.database $given.storage }}
{{- fail "`config` must not have `database` or `storage`: set `database.secret` and `storage.secret`" }}
{{- end }}
{{- if dig "sessions" "shutdown_grace" "" $given }}
{{- fail "`config` must not have `shutdown_grace`: set `shutdownGraceSeconds`" }}
{{- end }}
{{- if dig "sandbox" "kubernetes" "namespace" "" $given }}
{{- fail "`config` must not have the sessions' `namespace`: set `sessions.namespace`" }}
{{- end }}
{{- $image := required "set `image` to the gateway's image" .Values.image }}
{{- $sessionImage := required "set `sessionImage` to the image in which sessions run" .Values.sessionImage }}
{{- $namespace := include "moorage.sessionsNamespace" . }}
{{- $kubernetes := dict "namespace" $namespace "runner_image" $image "pull_secrets" .Values.pullSecrets }}
{{- $config := dict "sandbox" (dict "backend" "kubernetes" "default_image" "base" "kubernetes" $kubernetes) }}
{{- $_ := set $config "images" (dict "base" (dict "name" $sessionImage)) }}
{{- $_ := set $config "sessions" (dict "shutdown_grace" (printf "%ds" (int .Values.shutdownGraceSeconds))) }}
{{- if .Values.storage.secret }}
{{- $_ := set $config "storage" "${MOORAGE_STORAGE}" }}
{{- end }}
{{- mustMergeOverwrite $config $given | toToml }}
{{- end }}
