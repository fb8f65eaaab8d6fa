# Sessions need no network: their link is an exec stream, which goes through the kubelet.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deny-all
  namespace: moorage-sessions
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
