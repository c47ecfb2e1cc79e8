# A job and its PVC, from the kustomization in training/production.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: training
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/ml/finetune-operator.git
    targetRevision: main
    path: examples/argocd/training/production
  destination:
    server: https://kubernetes.default.svc
    namespace: training
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    # The operator's Application may not have made the CRDs yet. With `refresh`, a retry takes the latest commit.
    retry:
      limit: -1
      refresh: true
      backoff: {duration: 5s, factor: 2, maxDuration: 3m}
