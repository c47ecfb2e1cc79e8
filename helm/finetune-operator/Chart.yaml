apiVersion: v2
name: finetune-operator
description: Fine-tunes transformers from FineTuneJob resources
type: application
version: 0.4.0
appVersion: 0.4.0
# The first release in which a CRD's CEL rules are stable.
kubeVersion: ">=1.29.0-0"
