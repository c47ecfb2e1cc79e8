apiVersion: v2
name: finetune-operator
description: Fine-tunes transformers from FineTuneJob resources
type: application
version: 0.4.0
appVersion: 0.4.0
# Earlier API servers rate the CRD's rules as too costly.
kubeVersion: ">=1.30.0-0"
