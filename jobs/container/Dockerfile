# From the repository's root; the second line makes the image that pyxis.sbatch takes:
#   docker build -f jobs/container/Dockerfile -t ddp_mnist .
#   enroot import -o ddp_mnist.sqsh dockerd://ddp_mnist:latest
FROM debian:12

COPY CMakeLists.txt Makefile jobs/container/install /src/
COPY cmake /src/cmake
COPY cuda /src/cuda
COPY data/catalogue.json /src/data/
COPY scripts /src/scripts
COPY src /src/src
RUN /src/install

# These ask enroot and Docker for the host's driver.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
