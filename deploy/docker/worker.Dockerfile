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
COPY --from=build /opt/tandem /opt/tandem
ENV PATH=/opt/tandem/bin:$PATH HF_HOME=/models NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 50061
ENTRYPOINT ["tandem-worker"]
