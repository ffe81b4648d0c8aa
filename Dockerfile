FROM python:3.11-slim-bookworm AS base
ENV PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all: PIP_DISABLE_PIP_VERSION_CHECK=1
ENV PATH=/opt/meanvc/bin:$PATH MEANVC_CACHE_DIR=/opt/meanvc/graphs

FROM base AS build
WORKDIR /src
COPY requirements/build.txt requirements/serve.txt ./
RUN python3 -m venv /opt/builder \
 && /opt/builder/bin/pip install --require-hashes -r build.txt \
 && python3 -m venv /opt/meanvc \
 && /opt/meanvc/bin/pip install --require-hashes -r serve.txt
COPY pyproject.toml README.md LICENSE ./
COPY meanvc_core meanvc_core
COPY service service
# With no index, a dependency that the lock lacks fails the build.
RUN /opt/builder/bin/pip wheel --no-build-isolation --no-deps --wheel-dir dist . \
 && pip install --no-index dist/*.whl \
 && meanvc models prepare

FROM build AS loadtest
COPY requirements/loadtest.txt ./
RUN pip install --require-hashes -r loadtest.txt
COPY loadtest /loadtest
WORKDIR /loadtest
USER 10001:10001
ENTRYPOINT ["locust", "--headless", "--only-summary"]

FROM base AS serve
RUN useradd --uid 10001 --user-group --home-dir /var/lib/meanvc --shell /usr/sbin/nologin meanvc \
 && install -d -m 700 -o meanvc -g meanvc /var/lib/meanvc
COPY --from=build /opt/meanvc /opt/meanvc
ENV MEANVC_HOST=0.0.0.0 MEANVC_PORT=8000
ENV MEANVC_DATA_DIR=/var/lib/meanvc MEANVC_MODELS_DIR=/opt/meanvc/models
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
  CMD ["python3", "-c", "import http.client, os; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['MEANVC_PORT'])); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["meanvc"]
CMD ["serve"]
