# Tests every change. A tag such as v1.2.3 also publishes the images to ghcr.io, and the other files as a release.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0  # the upgrade test starts from the previous release
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: |
          grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml || {
            echo "::error::The tag $GITHUB_REF_NAME is not the version in pyproject.toml."
            exit 1
          }
      - name: Make room for the test cluster
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Test and build
        env:
          # Without it pip installs torch's CUDA build.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
        run: |
          export PATH=$PATH:$CONDA/condabin
          .ci/run
          make dist REGISTRY="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  images:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        include:
          - name: finetune-operator
            options: --file operator/Dockerfile
          - name: finetune-trainer-cpu
            options: --file trainer-image/Dockerfile
          - name: finetune-trainer-cuda
            options: --file trainer-image/Dockerfile --build-arg RDMA=1 --build-arg TORCH_INDEX_URL=
          - name: finetune-trainer-cuda12
            options: >-
              --file trainer-image/Dockerfile --build-arg RDMA=1
              --build-arg TORCH_INDEX_URL=https://download.pytorch.org/whl/cu126
          - name: finetune-trainer-deepspeed
            options: >-
              --file trainer-image/Dockerfile --build-arg RDMA=1 --build-arg TORCH_INDEX_URL=
              --build-arg EXTRAS=trainer,onnx,deepspeed,s3,gcs,azure,mlflow
          - name: finetune-trainer-mpi
            options: --file trainer-image/Dockerfile --build-arg EXTRAS=mpi,s3,gcs,azure,mlflow
          - name: finetune-trainer-mlx
            options: --file trainer-image/Dockerfile --build-arg EXTRAS=mlx,s3,gcs,azure,mlflow
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for CUDA
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Build and push
        env:
          TOKEN: ${{ github.token }}
        run: |
          image="ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/${{ matrix.name }}:${GITHUB_REF_NAME#v}"
          source="org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
          docker build ${{ matrix.options }} --label "$source" --tag "$image" .
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker push "$image"

  release:
    needs: images
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - name: Publish the files
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
