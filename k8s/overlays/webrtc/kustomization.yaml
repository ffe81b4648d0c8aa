apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: meanvc
resources: [../production]
patches:
  - path: host-ports.yaml
  - target: { kind: NetworkPolicy, name: meanvc }
    patch: |
      - op: add
        path: /spec/ingress/-
        value: { ports: [{ port: 40000, endPort: 40031, protocol: UDP }] }
  # No stricter level allows host ports.
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata:
        name: meanvc
        labels: { pod-security.kubernetes.io/enforce: privileged }
