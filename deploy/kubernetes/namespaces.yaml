# Two namespaces, because whoever can create pods in one can read its secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: moorage
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: v1
kind: Namespace
metadata:
  name: moorage-sessions
  labels:
    pod-security.kubernetes.io/enforce: restricted
