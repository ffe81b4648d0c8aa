apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: meanvc
resources: [../../base, scaling.yaml, alerts.yaml]
patches:
  # Otherwise each apply would undo the autoscaler's choice.
  - target: { kind: Deployment, name: meanvc }
    patch: |
      - { op: remove, path: /spec/replicas }
