# docker build --tag passlens .
# docker build --tag passlens:cuda --target cuda .

# The libraries that pygraphviz's wheel links, and a font to measure labels with. scripts/check_image.py tests the list.
ARG SYSTEM_PACKAGES="fontconfig-config libexpat1 libglib2.0-0 libx11-6 libxext6 libxrender1"

# nvidia-cudnn-frontend has no wheel for Python 3.15. The CUDA libraries come as wheels, so the host needs only a
# driver and the NVIDIA Container Toolkit.
FROM python:3.14-slim-trixie AS cuda-build
COPY . /source
RUN python -m venv /opt/passlens
RUN /opt/passlens/bin/pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt "/source[team,cuda]"

FROM python:3.15-slim-trixie AS cpu-build
COPY . /source
RUN python -m venv /opt/passlens
RUN /opt/passlens/bin/pip install --no-cache-dir --only-binary :all: --constraint /source/constraints.txt "/source[team]"

FROM python:3.14-slim-trixie AS cuda
ARG SYSTEM_PACKAGES
RUN apt-get update && apt-get install --yes --no-install-recommends $SYSTEM_PACKAGES && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 10001 passlens && install -d -o passlens -g passlens -m 700 /data
ENV PATH=/opt/passlens/bin:$PATH PASSLENS_DATA=/data PASSLENS_LOG=info
USER 10001
VOLUME /data
EXPOSE 8765
HEALTHCHECK --start-period=30s CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8765/healthz')"]
ENTRYPOINT ["passlens"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8765"]
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=cuda-build /opt/passlens /opt/passlens

# The last stage is the default. It repeats the one above, since a stage cannot have two base images.
FROM python:3.15-slim-trixie AS cpu
ARG SYSTEM_PACKAGES
RUN apt-get update && apt-get install --yes --no-install-recommends $SYSTEM_PACKAGES && rm -rf /var/lib/apt/lists/*
RUN useradd --create-home --uid 10001 passlens && install -d -o passlens -g passlens -m 700 /data
ENV PATH=/opt/passlens/bin:$PATH PASSLENS_DATA=/data PASSLENS_LOG=info
USER 10001
VOLUME /data
EXPOSE 8765
HEALTHCHECK --start-period=30s CMD ["python", "-c", "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8765/healthz')"]
ENTRYPOINT ["passlens"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8765"]
COPY --from=cpu-build /opt/passlens /opt/passlens
