# The default command writes the tables into /results. docs/tables.md has the commands, and what has been verified.
ARG BASE=python:3.11.7-slim-bookworm

FROM ${BASE} AS base
RUN useradd --create-home --uid 1000 zoo \
    && install -d -o zoo -g zoo /results \
    && python3 -m venv /opt/zoo
# Any user may run it, so that the mounted folder can stay its owner's.
ENV PATH=/opt/zoo/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 HOME=/tmp
WORKDIR /src
COPY pyproject.toml README.md LICENSE constraints.txt constraints-oldest.txt requirements-jax.txt ./
COPY zoo zoo
COPY training training
CMD ["zoo", "tables", "--memory", "12GiB", "--out", "/results"]

# With XLA's GPU compiler, which plans the tables for a card without one.
FROM base AS cpu
RUN pip install --constraint constraints.txt --constraint requirements-jax.txt '.[cards]'
USER 1000
WORKDIR /results

# Over Gloo, on the TensorFlow that Horovod's GPU code can also be built against.
FROM base AS horovod
COPY scripts/install-horovod scripts/
# Debian drops superseded versions from its archive, so these cannot be pinned.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends cmake g++ make openssh-client \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --constraint constraints-oldest.txt '.[cuda]' \
    && scripts/install-horovod python \
    && rm -rf /tmp/.cache
USER 1000
WORKDIR /results

# The last stage is the default. CUDA's libraries come with the extra, and the driver from the host.
FROM base AS gpu
RUN pip install --constraint constraints.txt '.[cuda]'
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 1000
WORKDIR /results
