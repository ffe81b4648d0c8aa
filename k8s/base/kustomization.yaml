apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: meanvc
resources: [namespace.yaml, meanvc.yaml, redis.yaml, network.yaml]
configMapGenerator:
  - name: settings
    literals:
      - MEANVC_DRAIN_SECONDS=25
      - MEANVC_MAX_UPLOAD_MB=128
