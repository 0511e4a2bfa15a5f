# From the repository's root: docker build -f deploy/docker/router.Dockerfile -t tandem-router .
FROM debian:12-slim AS base
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home tandem && install -d -o tandem /models

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends curl
COPY . /source
RUN TANDEM_CUDA=0 /source/deploy/install /opt/tandem router

FROM base
COPY --from=build /opt/tandem /opt/tandem
ENV PATH=/opt/tandem/bin:$PATH HF_HOME=/models
USER 10001
EXPOSE 50051 8000
ENTRYPOINT ["tandem-router"]
