# kubectl apply -k deploy/kubernetes; docs/deployment.md has the steps before it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - namespaces.yaml
  - rbac.yaml
  - network-policy.yaml
  - gateway.yaml

images:
  # The same as `runner_image` in gateway.toml.
  - name: moorage
    newName: registry.example.com/moorage
    newTag: 0.1.0

configMapGenerator:
  - name: moorage
    namespace: moorage
    files:
      - config.toml=gateway.toml
