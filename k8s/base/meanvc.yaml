apiVersion: apps/v1
kind: Deployment
metadata:
  name: meanvc
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: meanvc }
  template:
    metadata:
      labels: { app.kubernetes.io/name: meanvc }
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # or the Service would set MEANVC_PORT to a URL
      terminationGracePeriodSeconds: 40 # past preStop and the drain
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: meanvc }
      containers:
        - name: meanvc
          image: meanvc:0.1.0
          ports:
            - { name: http, containerPort: 8000, protocol: TCP }
          envFrom:
            - configMapRef: { name: settings }
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: { name: redis, key: password }
            - { name: MEANVC_REDIS_URL, value: "redis://:$(REDIS_PASSWORD)@redis:6379" }
            - { name: MEANVC_TENANTS_FILE, value: /etc/meanvc/tenants.toml }
          # Workers are counted from the limit. An equal request lets the kubelet pin the cores.
          resources:
            requests: { cpu: 2, memory: 1Gi, ephemeral-storage: 8Gi }
            limits: { cpu: 2, memory: 1Gi }
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # for the Ingress to stop sending streams that would be refused
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tenants, mountPath: /etc/meanvc, readOnly: true } # a subPath never updates
            - { name: uploads, mountPath: /tmp }
      volumes:
        - name: tenants
          secret: { secretName: tenants, defaultMode: 0440 }
        - name: uploads
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: meanvc
  labels: { app.kubernetes.io/name: meanvc }
spec:
  selector: { app.kubernetes.io/name: meanvc }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: meanvc
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/name: meanvc }
