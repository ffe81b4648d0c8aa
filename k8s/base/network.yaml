apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: meanvc
  annotations:
    nginx.ingress.kubernetes.io/proxy-read-timeout: "3600"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "3600"
    # The service sets the limits, and buffering would put audio on the proxy's disk.
    nginx.ingress.kubernetes.io/proxy-body-size: "0"
    nginx.ingress.kubernetes.io/proxy-request-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
spec:
  tls:
    - { hosts: [voice.example], secretName: tls }
  rules:
    - host: voice.example
      http:
        paths:
          - path: /v1 # not the root, since /metrics needs no key
            pathType: Prefix
            backend:
              service: { name: meanvc, port: { name: http } }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: meanvc
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: meanvc }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: { meanvc-access: "true" }
      ports:
        - { port: 8000, protocol: TCP }
  egress:
    - to:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: redis }
      ports:
        - { port: 6379, protocol: TCP }
    - ports: # to any address, since a node's own DNS cache is not a pod
        - { port: 53, protocol: UDP }
        - { port: 53, protocol: TCP }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: { app.kubernetes.io/name: redis }
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app.kubernetes.io/name: meanvc }
      ports:
        - { port: 6379, protocol: TCP }
