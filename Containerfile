# The images. Podman and Docker build only the stages that a target needs.
#
#   podman build -f Containerfile --target cpu  -t willis:0.1.0 .
#   podman build -f Containerfile --target cuda -t willis:0.1.0-cuda .

# The base needs a shell, libstdc++, and a glibc that is no older than the Rust image's.
ARG BASE_IMAGE=debian:bookworm-slim
ARG RUST_IMAGE=rust:1.100-bookworm
ARG PYTHON_IMAGE=python:3.13-slim-bookworm
# To pack a binary that is built already, name an image that has it as /out/bin/willis, and root
# certificates in /etc/ssl/certs.
ARG CPU_BUILD=cpu-build
ARG CUDA_BUILD=cuda-build

FROM ${RUST_IMAGE} AS cpu-build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out && strip /out/bin/willis

FROM ${RUST_IMAGE} AS cuda-build
WORKDIR /source
COPY . .
RUN cargo install --locked --path . --root /out --features cuda && strip /out/bin/willis

FROM ${PYTHON_IMAGE} AS cuda-libraries
COPY packaging/cuda-libraries /
RUN /cuda-libraries /cuda

FROM ${CPU_BUILD} AS cpu-binary
FROM ${CUDA_BUILD} AS cuda-binary

FROM ${BASE_IMAGE} AS base
COPY LICENSE /usr/share/doc/willis/
USER 65532:65532
WORKDIR /tmp
ENV HOME=/tmp
ENTRYPOINT ["willis"]

FROM base AS cuda
COPY --from=cuda-libraries /cuda /usr/local/cuda
COPY --from=cuda-binary /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=cuda-binary /out/bin/willis /usr/local/bin/
# The driver comes from the node. GKE mounts it at /usr/local/nvidia.
ENV CUDA_PATH=/usr/local/cuda \
    LD_LIBRARY_PATH=/usr/local/cuda/lib:/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS cpu
COPY --from=cpu-binary /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=cpu-binary /out/bin/willis /usr/local/bin/
