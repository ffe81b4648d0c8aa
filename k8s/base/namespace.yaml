apiVersion: v1
kind: Namespace
metadata:
  name: meanvc
  labels:
    pod-security.kubernetes.io/enforce: restricted
