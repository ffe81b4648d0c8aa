name: meanvc

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # it rotates, unlike the default

services:
  meanvc:
    <<: *confined
    build: .
    init: true
    restart: unless-stopped
    stop_grace_period: 35s # past the drain
    environment:
      MEANVC_API_KEYS: ${MEANVC_API_KEY:?see .env.example}
      MEANVC_REDIS_URL: redis://:${REDIS_PASSWORD:?see .env.example}@redis:6379
    ports: ["${PUBLISH:-127.0.0.1:8000}:8000"]
    volumes: ["uploads:/tmp"] # too large for a tmpfs
    networks: [default, store, metrics]
    depends_on:
      redis: { condition: service_healthy }

  redis:
    <<: *confined
    image: redis:8.2-alpine
    user: redis
    restart: unless-stopped
    command:
      - redis-server
      - --requirepass
      - ${REDIS_PASSWORD:?see .env.example}
      - --appendonly
      - "yes"
      - --appendfsync
      - always
      - --maxmemory-policy
      - noeviction
      - --save
      - ""
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?see .env.example}
    healthcheck:
      test: [CMD-SHELL, "redis-cli ping | grep -q PONG"]
      interval: 5s
      start_period: 60s
    volumes: ["voices:/data"]
    networks: [store]

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    networks: [metrics]

  grafana:
    <<: *confined
    image: grafana/grafana:12.3.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?see .env.example}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/meanvc.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    ports: ["127.0.0.1:3000:3000"]
    tmpfs: [/tmp]
    volumes:
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - grafana:/var/lib/grafana
    networks: [default, metrics]

  locust:
    <<: *confined
    profiles: [loadtest]
    build: { context: ., target: loadtest }
    command: [-u, "22", -r, "5", -t, "60"]
    environment:
      LOCUST_HOST: http://meanvc:8000
      MEANVC_API_KEY: ${MEANVC_API_KEY:?see .env.example}
    tmpfs: [/tmp]
    depends_on:
      meanvc: { condition: service_healthy }

networks:
  store: { internal: true }
  metrics: { internal: true }

volumes:
  voices:
  uploads:
  prometheus:
  grafana:
