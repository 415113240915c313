# One image for CUDA and CPU: torch's wheels bring the CUDA libraries, and the host brings the driver.
#   docker build -t fp8kit .
#   docker run --gpus all -v "$PWD:/data" fp8kit quantize MODEL --out out
#   docker run --gpus all -v "$PWD:/data" -p 127.0.0.1:8000:8000 fp8kit serve out --host 0.0.0.0
# Leave out --gpus on a CPU. Add --ipc host for several GPUs, whose ranks talk through shared memory.
FROM python:3.12-slim

# gcc stays in the image: Triton compiles its launchers at run time, against the Python.h of the base image.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, so that a change to the source does not download it again.
COPY constraints.txt /src/
RUN pip install --no-cache-dir -c /src/constraints.txt torch
COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt /src

# Downloads and compiled kernels go to the mounted folder, so they outlive the container, under any --user.
ENV HOME=/data USER=fp8kit NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONNOUSERSITE=1
WORKDIR /data
EXPOSE 8000
ENTRYPOINT ["fp8kit"]
CMD ["--help"]
