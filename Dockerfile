# For a CPU:         docker build -t workerpool .
# For NVIDIA cards:  docker build -t workerpool --build-arg DEVICE=cuda .
ARG DEVICE=cpu

FROM debian:bookworm-slim AS base
# The CPU kernels and Triton's launchers are compiled at the first start, for the machine that runs them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates g++ openssl python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN python3 -m venv /opt/workerpool
ENV PATH=/opt/workerpool/bin:$PATH PIP_NO_CACHE_DIR=1
COPY constraints.txt /src/

# torch has a layer of its own, so that a change to the source does not download it again.
FROM base AS cpu
RUN pip install -c /src/constraints.txt --extra-index-url https://download.pytorch.org/whl/cpu torch

FROM base AS cuda
RUN pip install -c /src/constraints.txt torch

FROM $DEVICE
ARG EXTRAS=wyoming
COPY . /src
RUN pip install -c /src/constraints.txt "/src[$EXTRAS]"

RUN useradd --uid 10001 --create-home workerpool && install -d -o workerpool -g workerpool /cache /voices
USER 10001
ENV XDG_CACHE_HOME=/cache WORKERPOOL_VOICES=/voices WORKERPOOL_HOST=0.0.0.0
VOLUME /cache /voices
EXPOSE 8000

# The start period covers a first download of the model.
HEALTHCHECK --start-period=1h CMD ["python3", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["workerpool"]
