# Sessions need no network: their link is an exec stream, which goes through the kubelet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-deny-all
  namespace: {{ include "moorage.sessionsNamespace" . }}
  labels: {{- include "moorage.labels" . | nindent 4 }}
  annotations:
    # A session's pod can outlive the gateway.
    helm.sh/resource-policy: keep
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "moorage.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "moorage.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: replicas
      from:
        - podSelector:
            matchLabels: {{- include "moorage.labels" . | nindent 14 }}
    - ports:
        - port: http
      from:
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: NotIn
                values: [{{ include "moorage.sessionsNamespace" . | quote }}]
        {{- end }}
