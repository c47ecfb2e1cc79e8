# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetuneruntimes.finetune.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false
spec:
  group: finetune.dev
  scope: Cluster
  names:
    kind: FineTuneRuntime
    plural: finetuneruntimes
    singular: finetuneruntime
    shortNames:
    - ftr
  versions:
  - name: v1
    served: true
    storage: true
    additionalPrinterColumns:
    - name: Image
      type: string
      jsonPath: ".spec.image"
    - name: Accelerator
      type: string
      jsonPath: ".spec.accelerator"
    - name: Default
      type: boolean
      jsonPath: ".spec.default"
    - name: Age
      type: date
      jsonPath: ".metadata.creationTimestamp"
    schema:
      openAPIV3Schema:
        description: An image and a pod template that jobs run with. It belongs to the platform team.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            properties:
              image:
                description: The trainer image.
                maxLength: 512
                pattern: "^[!-~]+$"
                type: string
              launcher:
                default: torchrun
                description: 'How the bundled launcher starts a script: by `torchrun`, `mpi` or `mlx`, or `plain`. `none` is no launcher.'
                enum:
                - torchrun
                - plain
                - mpi
                - mlx
                - none
                type: string
              accelerator:
                maxLength: 253
                minLength: 1
                type: string
                description: The resource that the image trains on, such as `nvidia.com/gpu`. Unset for the CPU.
              default:
                type: boolean
                description: Chooses this runtime for jobs that ask for its accelerator and name no runtime.
                default: false
              gangScheduling:
                enum:
                - coscheduling
                - volcano
                type: string
                description: Gives each attempt a PodGroup for this scheduler, which then places all of its pods or none.
              podTemplate:
                properties:
                  metadata:
                    properties:
                      labels:
                        type: object
                        description: As in a pod.
                        additionalProperties:
                          type: string
                      annotations:
                        type: object
                        description: As in a pod.
                        additionalProperties:
                          type: string
                    type: object
                    description: Labels and annotations for every pod.
                  spec:
                    properties:
                      containers:
                        items:
                          properties:
                            name:
                              description: As in a pod.
                              maxLength: 63
                              pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
                              type: string
                            image:
                              maxLength: 512
                              pattern: "^[!-~]+$"
                              type: string
                              description: As in a pod.
                            imagePullPolicy:
                              type: string
                              description: As in a pod.
                            command:
                              items:
                                type: string
                              type: array
                              description: As in a pod.
                            args:
                              items:
                                type: string
                              type: array
                              description: As in a pod.
                            workingDir:
                              type: string
                              description: As in a pod.
                            env:
                              items:
                                properties:
                                  name:
                                    description: The variable's name.
                                    maxLength: 253
                                    pattern: "^[-._a-zA-Z][-._a-zA-Z0-9]*$"
                                    type: string
                                  value:
                                    maxLength: 32768
                                    pattern: "^[^\\x00]*$"
                                    type: string
                                    description: Its value.
                                  valueFrom:
                                    properties:
                                      secretKeyRef:
                                        properties:
                                          name:
                                            description: The object's name.
                                            maxLength: 253
                                            pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                                            type: string
                                          key:
                                            description: The key to read.
                                            maxLength: 253
                                            minLength: 1
                                            type: string
                                          optional:
                                            type: boolean
                                            description: Lets the pod start without the object or the key.
                                        required:
                                        - name
                                        - key
                                        type: object
                                        description: A key of a Secret.
                                      configMapKeyRef:
                                        properties:
                                          name:
                                            description: The object's name.
                                            maxLength: 253
                                            pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                                            type: string
                                          key:
                                            description: The key to read.
                                            maxLength: 253
                                            minLength: 1
                                            type: string
                                          optional:
                                            type: boolean
                                            description: Lets the pod start without the object or the key.
                                        required:
                                        - name
                                        - key
                                        type: object
                                        description: A key of a ConfigMap.
                                      fieldRef:
                                        type: object
                                        description: A field of the pod.
                                        x-kubernetes-preserve-unknown-fields: true
                                      resourceFieldRef:
                                        type: object
                                        description: A limit or request of the container.
                                        x-kubernetes-preserve-unknown-fields: true
                                    type: object
                                    description: Where the kubelet reads its value.
                                required:
                                - name
                                type: object
                                x-kubernetes-validations:
                                - message: name is one that the operator sets, for the rendezvous or the trainer
                                  rule: "!(self.name in ['WORLD_SIZE', 'RANK', 'LOCAL_RANK', 'MASTER_ADDR', 'MASTER_PORT', 'PET_NNODES', 'PET_NPROC_PER_NODE', 'PET_NODE_RANK', 'PET_MASTER_ADDR', 'PET_MASTER_PORT', 'FINETUNE_JOB', 'FINETUNE_ATTEMPT', 'FINETUNE_OUTPUT', 'FINETUNE_ASSIGNMENT', 'FINETUNE_PROGRESS_ADDRESS', 'FINETUNE_OUTCOME_FILE'])"
                                - message: set value or valueFrom, not both
                                  rule: "!(has(self.value) && has(self.valueFrom))"
                              maxItems: 128
                              type: array
                              x-kubernetes-list-map-keys:
                              - name
                              x-kubernetes-list-type: map
                              description: As in a pod.
                            envFrom:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 128
                              type: array
                              description: As in a pod.
                            ports:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 128
                              type: array
                              description: As in a pod.
                            resources:
                              properties:
                                limits:
                                  maxProperties: 32
                                  type: object
                                  description: The most that a node may use, such as `cpu`, `memory` and `nvidia.com/gpu`.
                                  additionalProperties:
                                    allOf:
                                    - not:
                                        enum:
                                        - true
                                        - false
                                    - maxItems: 0
                                      maxProperties: 0
                                      minItems: 1
                                      minProperties: 1
                                    maxLength: 32
                                    maximum: 9007199254740992
                                    minimum: 0
                                    pattern: "^\\+?([0-9]+\\.?[0-9]*|\\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"
                                    x-kubernetes-preserve-unknown-fields: true
                                requests:
                                  maxProperties: 32
                                  type: object
                                  description: What the scheduler reserves for a node.
                                  additionalProperties:
                                    allOf:
                                    - not:
                                        enum:
                                        - true
                                        - false
                                    - maxItems: 0
                                      maxProperties: 0
                                      minItems: 1
                                      minProperties: 1
                                    maxLength: 32
                                    maximum: 9007199254740992
                                    minimum: 0
                                    pattern: "^\\+?([0-9]+\\.?[0-9]*|\\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"
                                    x-kubernetes-preserve-unknown-fields: true
                              type: object
                              description: As in a pod.
                            volumeMounts:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 128
                              type: array
                              description: As in a pod.
                            securityContext:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            lifecycle:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            livenessProbe:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            readinessProbe:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            startupProbe:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                          required:
                          - name
                          type: object
                        maxItems: 16
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                        description: As in a pod.
                      initContainers:
                        items:
                          properties:
                            name:
                              description: As in a pod.
                              maxLength: 63
                              pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
                              type: string
                            image:
                              maxLength: 512
                              pattern: "^[!-~]+$"
                              type: string
                              description: As in a pod.
                            imagePullPolicy:
                              type: string
                              description: As in a pod.
                            command:
                              items:
                                type: string
                              type: array
                              description: As in a pod.
                            args:
                              items:
                                type: string
                              type: array
                              description: As in a pod.
                            workingDir:
                              type: string
                              description: As in a pod.
                            env:
                              items:
                                properties:
                                  name:
                                    description: The variable's name.
                                    maxLength: 253
                                    pattern: "^[-._a-zA-Z][-._a-zA-Z0-9]*$"
                                    type: string
                                  value:
                                    maxLength: 32768
                                    pattern: "^[^\\x00]*$"
                                    type: string
                                    description: Its value.
                                  valueFrom:
                                    properties:
                                      secretKeyRef:
                                        properties:
                                          name:
                                            description: The object's name.
                                            maxLength: 253
                                            pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                                            type: string
                                          key:
                                            description: The key to read.
                                            maxLength: 253
                                            minLength: 1
                                            type: string
                                          optional:
                                            type: boolean
                                            description: Lets the pod start without the object or the key.
                                        required:
                                        - name
                                        - key
                                        type: object
                                        description: A key of a Secret.
                                      configMapKeyRef:
                                        properties:
                                          name:
                                            description: The object's name.
                                            maxLength: 253
                                            pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                                            type: string
                                          key:
                                            description: The key to read.
                                            maxLength: 253
                                            minLength: 1
                                            type: string
                                          optional:
                                            type: boolean
                                            description: Lets the pod start without the object or the key.
                                        required:
                                        - name
                                        - key
                                        type: object
                                        description: A key of a ConfigMap.
                                      fieldRef:
                                        type: object
                                        description: A field of the pod.
                                        x-kubernetes-preserve-unknown-fields: true
                                      resourceFieldRef:
                                        type: object
                                        description: A limit or request of the container.
                                        x-kubernetes-preserve-unknown-fields: true
                                    type: object
                                    description: Where the kubelet reads its value.
                                required:
                                - name
                                type: object
                                x-kubernetes-validations:
                                - message: name is one that the operator sets, for the rendezvous or the trainer
                                  rule: "!(self.name in ['WORLD_SIZE', 'RANK', 'LOCAL_RANK', 'MASTER_ADDR', 'MASTER_PORT', 'PET_NNODES', 'PET_NPROC_PER_NODE', 'PET_NODE_RANK', 'PET_MASTER_ADDR', 'PET_MASTER_PORT', 'FINETUNE_JOB', 'FINETUNE_ATTEMPT', 'FINETUNE_OUTPUT', 'FINETUNE_ASSIGNMENT', 'FINETUNE_PROGRESS_ADDRESS', 'FINETUNE_OUTCOME_FILE'])"
                                - message: set value or valueFrom, not both
                                  rule: "!(has(self.value) && has(self.valueFrom))"
                              maxItems: 128
                              type: array
                              x-kubernetes-list-map-keys:
                              - name
                              x-kubernetes-list-type: map
                              description: As in a pod.
                            envFrom:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 128
                              type: array
                              description: As in a pod.
                            ports:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 128
                              type: array
                              description: As in a pod.
                            resources:
                              properties:
                                limits:
                                  maxProperties: 32
                                  type: object
                                  description: The most that a node may use, such as `cpu`, `memory` and `nvidia.com/gpu`.
                                  additionalProperties:
                                    allOf:
                                    - not:
                                        enum:
                                        - true
                                        - false
                                    - maxItems: 0
                                      maxProperties: 0
                                      minItems: 1
                                      minProperties: 1
                                    maxLength: 32
                                    maximum: 9007199254740992
                                    minimum: 0
                                    pattern: "^\\+?([0-9]+\\.?[0-9]*|\\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"
                                    x-kubernetes-preserve-unknown-fields: true
                                requests:
                                  maxProperties: 32
                                  type: object
                                  description: What the scheduler reserves for a node.
                                  additionalProperties:
                                    allOf:
                                    - not:
                                        enum:
                                        - true
                                        - false
                                    - maxItems: 0
                                      maxProperties: 0
                                      minItems: 1
                                      minProperties: 1
                                    maxLength: 32
                                    maximum: 9007199254740992
                                    minimum: 0
                                    pattern: "^\\+?([0-9]+\\.?[0-9]*|\\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]{1,2})?$"
                                    x-kubernetes-preserve-unknown-fields: true
                              type: object
                              description: As in a pod.
                            volumeMounts:
                              items:
                                type: object
                                x-kubernetes-preserve-unknown-fields: true
                              maxItems: 128
                              type: array
                              description: As in a pod.
                            securityContext:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            lifecycle:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            livenessProbe:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            readinessProbe:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            startupProbe:
                              type: object
                              description: As in a pod.
                              x-kubernetes-preserve-unknown-fields: true
                            restartPolicy:
                              type: string
                              description: As in a pod.
                          required:
                          - name
                          type: object
                        maxItems: 16
                        type: array
                        x-kubernetes-list-map-keys:
                        - name
                        x-kubernetes-list-type: map
                        description: As in a pod.
                      volumes:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 128
                        type: array
                        description: As in a pod.
                      affinity:
                        type: object
                        description: As in a pod.
                        x-kubernetes-preserve-unknown-fields: true
                      nodeSelector:
                        type: object
                        description: As in a pod.
                        additionalProperties:
                          type: string
                      tolerations:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 128
                        type: array
                        description: As in a pod.
                      topologySpreadConstraints:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 128
                        type: array
                        description: As in a pod.
                      priorityClassName:
                        type: string
                        description: As in a pod.
                      schedulerName:
                        type: string
                        description: As in a pod.
                      schedulingGates:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 128
                        type: array
                        description: As in a pod.
                      runtimeClassName:
                        type: string
                        description: As in a pod.
                      imagePullSecrets:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 128
                        type: array
                        description: As in a pod.
                      serviceAccountName:
                        maxLength: 253
                        pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                        type: string
                        description: As in a pod.
                      automountServiceAccountToken:
                        type: boolean
                        description: As in a pod.
                      enableServiceLinks:
                        type: boolean
                        description: As in a pod.
                      securityContext:
                        type: object
                        description: As in a pod.
                        x-kubernetes-preserve-unknown-fields: true
                      shareProcessNamespace:
                        type: boolean
                        description: As in a pod.
                      dnsConfig:
                        type: object
                        description: As in a pod.
                        x-kubernetes-preserve-unknown-fields: true
                      dnsPolicy:
                        type: string
                        description: As in a pod.
                      hostAliases:
                        items:
                          type: object
                          x-kubernetes-preserve-unknown-fields: true
                        maxItems: 128
                        type: array
                        description: As in a pod.
                      hostNetwork:
                        type: boolean
                        description: As in a pod.
                      hostPID:
                        type: boolean
                        description: As in a pod.
                      hostIPC:
                        type: boolean
                        description: As in a pod.
                      hostUsers:
                        type: boolean
                        description: As in a pod.
                    type: object
                    description: As in a pod. The main container is called `trainer`.
                type: object
                description: The pod that a job's own settings are merged over.
            required:
            - image
            type: object
            description: The image, and the pod around it.
        required:
        - spec
        type: object
