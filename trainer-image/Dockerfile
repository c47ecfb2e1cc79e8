# From the repository's root, each with `docker build --platform linux/amd64 -f trainer-image/Dockerfile .` and:
#   -t finetune-trainer-cpu:0.4.0
#   -t finetune-trainer-cuda:0.4.0 --build-arg RDMA=1 --build-arg TORCH_INDEX_URL=
#   -t finetune-trainer-cuda12:0.4.0 --build-arg RDMA=1 --build-arg TORCH_INDEX_URL=https://download.pytorch.org/whl/cu126
#   -t finetune-trainer-deepspeed:0.4.0 --build-arg RDMA=1 --build-arg TORCH_INDEX_URL= \
#     --build-arg EXTRAS=trainer,onnx,deepspeed,s3,gcs,azure,mlflow
#   -t finetune-trainer-mpi:0.4.0 --build-arg EXTRAS=mpi,s3,gcs,azure,mlflow
#   -t finetune-trainer-mlx:0.4.0 --build-arg EXTRAS=mlx,s3,gcs,azure,mlflow
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS dependencies
# Empty, torch comes from pip's usual index, whose Linux build carries the libraries of CUDA 13.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
# For a mirror, or a folder of wheels.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ARG EXTRAS=trainer,onnx,s3,gcs,azure,mlflow
COPY constraints.txt pyproject.toml /source/
# Their own tests, the clients that training never uses and the models outside BERT's family are not compiled, and
# torch's tests are removed: every node has to pull them.
RUN python3 -m venv /opt/venv \
 && case ",$EXTRAS," in *,trainer,*) /opt/venv/bin/pip install --no-cache-dir --no-compile -c /source/constraints.txt \
      ${TORCH_INDEX_URL:+--no-deps --index-url "$TORCH_INDEX_URL"} torch ;; esac \
 && python3 -c "import sys, tomllib; p = tomllib.load(sys.stdin.buffer)['project']; \
print(*p['dependencies'], *(d for e in sys.argv[1].split(',') for d in p['optional-dependencies'][e]), sep=chr(10))" \
      "$EXTRAS" </source/pyproject.toml \
  | xargs -d '\n' /opt/venv/bin/pip install --no-cache-dir --no-compile -c /source/constraints.txt \
 && rm -rf /opt/venv/lib/*/site-packages/torch/test \
 && { python3 -m compileall -qq /opt/venv/lib \
      -x '/(tests|testing/_internal|kubernetes|databricks|transformers/models/(?!auto/|electra/|\w*bert)\w+)/' \
      || true; }  # as in pip, a file may not compile

FROM dependencies AS source
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
COPY . /source
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps --root /installed /source

FROM ${BASE_IMAGE}
# Without libibverbs and its drivers, NCCL takes TCP in silence.
ARG RDMA
RUN [ -z "$RDMA" ] || { apt-get update && apt-get install -y --no-install-recommends ibverbs-providers libibverbs1 librdmacm1 \
 && rm -rf /var/lib/apt/lists/*; }
COPY --from=dependencies /opt/venv /opt/venv
# A layer of its own, so that after a change to the source a node pulls only this.
COPY --from=source /installed/opt/venv /opt/venv
# The root is read-only in a pod, and /tmp is a volume. GKE mounts the GPU driver under /usr/local/nvidia.
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
# On a GPU, torch would send some products to Triton, and transformers would fetch kernels from the Hub. Both can need a C compiler.
ENV TORCH_DISABLE_NATIVE_JIT=1 USE_HUB_KERNELS=NO
USER 1000:100
CMD ["python", "-m", "finetune_trainer.launcher"]
