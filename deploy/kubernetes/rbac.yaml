apiVersion: v1
kind: ServiceAccount
metadata:
  name: moorage
  namespace: moorage
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: moorage
  namespace: moorage-sessions
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, watch, delete]
  # An exec over a WebSocket is a GET, for which newer servers also want `create`.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [create, get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: moorage
  namespace: moorage-sessions
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: moorage
subjects:
  - kind: ServiceAccount
    name: moorage
    namespace: moorage
