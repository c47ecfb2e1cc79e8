#!/usr/bin/env bash
# Builds both Dockerfiles, the previous release's operator and the pause image into FOLDER/NAME.tar.
# Wheels and layers are kept in CACHE.
# It needs root, and neither a Docker engine nor a registry: the base image is made from Debian's packages.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p "${1:?the folder for the images}"
out=$(realpath "$1")
cache=$(realpath -m "${2:?the folder for the cache}")
# buildah's mounts and processes then end with this script.
(($$ == 1)) || exec unshare --pid --mount-proc --fork --kill-child hack/build-images.sh "$out" "$cache"

previous_commit=dcd1c3f
previous_version=0.3.0
version=$(sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
buildah() { command buildah --root "$cache/storage" --runroot "$cache/run" --storage-driver overlay "$@"; }
save() { rm -f "$out/$1.tar"; buildah push --quiet "$2" "docker-archive:$out/$1.tar:docker.io/library/$2"; }
download() {
  python -m pip download --quiet --dest "$cache/wheels" --find-links "$cache/wheels" \
    --python-version 3.11 --only-binary :all: -c constraints.txt "$@"
}

# from_scratch IMAGE SOURCE TARGET [OPTION...]: an archive as SOURCE is unpacked.
from_scratch() {
  local container
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$2" "$3" >/dev/null
  buildah config --env PATH=/usr/local/bin:/usr/bin:/bin "${@:4}" "$container"
  buildah commit --quiet --rm "$container" "$1" >/dev/null
}

# build NAME FOLDER
build() {
  echo "Building $1:$version"
  buildah build --quiet --layers --isolation chroot --pull-never --volume "$cache/wheels:/wheels:ro" \
    --build-arg BASE_IMAGE=finetune-base \
    --build-arg PIP_INDEX_URL= --build-arg PIP_NO_INDEX=1 --build-arg PIP_FIND_LINKS=/wheels "${@:3}" \
    --file "$2/Dockerfile" --tag "$1:$version" . >/dev/null
  save "$1" "$1:$version"
}

mkdir -p "$cache/wheels"
# Each change to the source leaves layers behind, and a failed build a container that holds some.
if (($(du -sm "$cache" | cut -f1) > 14000)); then { buildah rm --all && buildah rmi --prune; } >/dev/null; fi
if ! buildah inspect finetune-base &>/dev/null; then
  echo "Building a Debian base image with Python"
  # The machine's own mirror, if it serves the same release.
  mapfile -t sources < <(grep -ls bookworm /etc/apt/sources.list /etc/apt/sources.list.d/debian.sources)
  mmdebstrap --quiet --variant=essential --include=python3,python3-venv,ca-certificates,libstdc++6 \
    bookworm "$cache/base.tar" "${sources[@]}"
  from_scratch finetune-base "$cache/base.tar" /
  rm "$cache/base.tar"
fi
from_scratch finetune-pause:1 "$(realpath "$(command -v catatonit)")" /pause --entrypoint '["/pause", "-P"]'
save pause finetune-pause:1

torch=$(grep '^torch==' constraints.txt)+cpu
download --no-deps "$torch" 2>/dev/null || download --no-deps --index-url https://download.pytorch.org/whl/cpu "$torch"
download hatchling '.[operator,trainer,onnx,mpi,mlx,s3,gcs,azure,mlflow]'
build finetune-operator operator
build finetune-trainer-cpu trainer-image --build-arg TORCH_INDEX_URL=
for runtime in mpi mlx; do
  build "finetune-trainer-$runtime" trainer-image --build-arg "EXTRAS=$runtime,s3,gcs,azure,mlflow"
done

# For the upgrade test: the previous release's code, on top of this release's libraries.
git cat-file -e "$previous_commit" 2>/dev/null || git fetch --quiet --unshallow
rm -rf "$out/previous" && mkdir "$out/previous"
git archive "$previous_commit" crds helm operator trainer-image | tar -x -C "$out/previous"
container=$(buildah from --pull-never "finetune-operator:$version")
buildah add --quiet "$container" "$out/previous" /previous >/dev/null
buildah config --env PYTHONPATH=/previous/crds:/previous/operator "$container"
buildah commit --quiet --rm "$container" "finetune-operator:$previous_version" >/dev/null
save finetune-operator-previous "finetune-operator:$previous_version"
