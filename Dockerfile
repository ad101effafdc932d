# Two images: `cpu`, the default, runs every command; `gpu` adds PyCUDA for workers. See docs/deployment.md.
ARG CUDA_VERSION=12.8.1

FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04 AS gpu-build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-dev python3-venv
COPY . /source
RUN python3 -m venv /opt/loopwright && /opt/loopwright/bin/pip install --no-cache-dir '/source[postgres,cuda]'

FROM nvidia/cuda:${CUDA_VERSION}-runtime-ubuntu24.04 AS gpu
RUN apt-get update && apt-get install --yes --no-install-recommends python3 && rm -r /var/lib/apt/lists
RUN useradd --uid 10001 loopwright && install --directory --owner loopwright /keys /locks
COPY --from=gpu-build /opt/loopwright /opt/loopwright
ENV PATH=/opt/loopwright/bin:$PATH LOOPWRIGHT_HEALTH_FILE=/tmp/healthy
USER 10001
HEALTHCHECK --interval=30s --start-period=60s \
    CMD ["sh", "-c", "find \"$LOOPWRIGHT_HEALTH_FILE\" -mmin -2 | grep -q ."]
CMD ["loopwright", "worker", "--target", "cuda"]

FROM python:3.13-slim AS cpu-build
COPY . /source
RUN python -m venv /opt/loopwright && /opt/loopwright/bin/pip install --no-cache-dir '/source[postgres]'

FROM python:3.13-slim AS cpu
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 loopwright && install --directory --owner loopwright /keys /locks
COPY --from=cpu-build /opt/loopwright /opt/loopwright
ENV PATH=/opt/loopwright/bin:$PATH
USER 10001
EXPOSE 8470
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8470); c.request('GET', '/readyz'); exit(c.getresponse().status != 200)"]
CMD ["loopwright", "serve", "--host", "0.0.0.0", "--port", "8470", "--workers", "0"]
