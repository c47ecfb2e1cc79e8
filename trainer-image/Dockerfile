# From the repository's root:
#   docker build -f trainer-image/Dockerfile -t finetune-trainer-cpu:0.4.0 .
#   docker build -f trainer-image/Dockerfile -t finetune-trainer-cuda:0.4.0 --build-arg TORCH_INDEX_URL= .
#   docker build -f trainer-image/Dockerfile -t finetune-trainer-deepspeed:0.4.0 --build-arg TORCH_INDEX_URL= \
#     --build-arg EXTRAS=trainer,deepspeed,s3,gcs,azure,mlflow .
ARG BASE_IMAGE=python:3.11-slim-bookworm

FROM ${BASE_IMAGE} AS build
# Empty, torch comes from pip's usual index, whose Linux build carries the CUDA libraries.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu
# For a mirror, or a folder of wheels.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
ARG EXTRAS=trainer,s3,gcs,azure,mlflow
COPY constraints.txt pyproject.toml /source/
# The dependencies have a step of their own, so that a change to the source does not download them again.
# Their own tests, the clients that training never uses and the models outside BERT's family are not compiled, and
# torch's tests are removed: every node has to pull them.
RUN python3 -m venv /opt/venv \
 && /opt/venv/bin/pip install --no-cache-dir --no-compile -c /source/constraints.txt \
      ${TORCH_INDEX_URL:+--no-deps --index-url "$TORCH_INDEX_URL"} torch \
 && python3 -c "import sys, tomllib; p = tomllib.load(sys.stdin.buffer)['project']; \
print(*p['dependencies'], *(d for e in sys.argv[1].split(',') for d in p['optional-dependencies'][e]))" \
      "$EXTRAS" </source/pyproject.toml \
  | xargs /opt/venv/bin/pip install --no-cache-dir --no-compile -c /source/constraints.txt \
 && rm -rf /opt/venv/lib/*/site-packages/torch/test \
 && { python3 -m compileall -qq /opt/venv/lib \
      -x '/(tests|testing/_internal|kubernetes|databricks|transformers/models/(?!auto/|electra/|\w*bert)\w+)/' \
      || true; }  # as in pip, a file may not compile
COPY . /source
RUN /opt/venv/bin/pip install --no-cache-dir -c /source/constraints.txt "/source[$EXTRAS]"

FROM ${BASE_IMAGE}
COPY --from=build /opt/venv /opt/venv
# The root is read-only in a pod, and /tmp is a volume.
ENV PATH=/opt/venv/bin:/usr/local/bin:/usr/bin:/bin PYTHONUNBUFFERED=1 HOME=/tmp
# Where GKE mounts the GPU driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:100
CMD ["python", "-m", "finetune_trainer.launcher"]
