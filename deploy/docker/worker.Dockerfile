# From the repository's root: docker build -f deploy/docker/worker.Dockerfile -t tandem-worker .
# With --build-arg CUDA=0 it is for CPUs alone. NVIDIA's container runtime brings the driver.
FROM debian:12-slim AS base
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home tandem && install -d -o tandem /models

FROM base AS build
ARG CUDA=1
RUN apt-get update && apt-get install --yes --no-install-recommends curl
COPY . /source
RUN TANDEM_HOME=/toolchain TANDEM_CUDA=$CUDA /source/deploy/install /opt/tandem worker \
    && if [ "$CUDA" = 1 ]; then cp -L /toolchain/envs/cuda-*/lib/libnccl.so.2 /opt/tandem/lib; fi

FROM base
ARG CUDA=1
# NCCL loads these for InfiniBand and RoCE. Without them it falls back to TCP.
RUN if [ "$CUDA" = 1 ]; then \
      apt-get update && apt-get install --yes --no-install-recommends libibverbs1 ibverbs-providers \
      && rm -rf /var/lib/apt/lists/*; \
    fi
COPY --from=build /opt/tandem /opt/tandem
# GKE mounts the driver at /usr/local/nvidia, and does not tell the dynamic linker.
ENV PATH=/opt/tandem/bin:$PATH HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
EXPOSE 50061
ENTRYPOINT ["tandem-worker"]
