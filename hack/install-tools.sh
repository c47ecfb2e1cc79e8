#!/usr/bin/env bash
# Installs Kubernetes, Helm and the servers and checkers of the tests from conda-forge into the given folder.
set -euo pipefail
conda=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "Kubernetes and the tests' servers come from conda-forge: put micromamba, mamba or conda on the PATH." >&2
  exit 1
}
rm -rf "${1:?the folder to install into}"
create() { "$conda" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"; }
# Argo CD's one binary holds all of its components.
create "$1" kubernetes-server=1.34.3 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 etcd=3.4.16 coredns=1.8.4 \
  seaweedfs=4.18 nodejs=22.22.3 actionlint=1.7.12 argocd-cli=3.4.3 kustomize=5.8.1 redis-server=8.6.2
# The oldest Kubernetes that Chart.yaml names.
create "$1/oldest" kubernetes-server=1.30.3
create "$1/helm3" kubernetes-helm=3.15.1
ln -s ../helm3/bin/helm "$1/bin/helm3"
