apiVersion: v2
name: finetune-operator
description: Fine-tunes transformers from FineTuneJob resources
type: application
version: 0.1.0
appVersion: 0.1.0
# The CRDs' rules use CEL's optional fields.
kubeVersion: ">=1.30.0-0"
