# Written by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: finetunejobs.finetune.dev
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Prune=false
spec:
  group: finetune.dev
  scope: Namespaced
  names:
    kind: FineTuneJob
    plural: finetunejobs
    singular: finetunejob
    shortNames:
    - ftj
  versions:
  - name: v1
    served: true
    storage: true
    subresources:
      status: {}
    selectableFields:
    - jsonPath: ".status.phase"
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: ".status.phase"
    - name: Nodes
      type: integer
      jsonPath: ".spec.nodes"
    - name: Progress
      type: string
      jsonPath: ".status.progress.summary"
    - name: Loss
      type: number
      jsonPath: ".status.progress.loss"
    - name: Restarts
      type: integer
      jsonPath: ".status.restarts"
    - name: Age
      type: date
      jsonPath: ".metadata.creationTimestamp"
    - name: Run
      type: string
      jsonPath: ".status.run"
      priority: 1
    - name: Message
      type: string
      jsonPath: ".status.conditions[?(@.type==\"Running\")].message"
      priority: 1
    schema:
      openAPIV3Schema:
        description: Fine-tunes a transformer on one or more nodes.
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
          spec:
            properties:
              recipe:
                properties:
                  task:
                    description: What the model learns.
                    enum:
                    - question-answering
                    - text-classification
                    - multi-label-classification
                    - text-regression
                    - token-classification
                    - embedding
                    - text-generation
                    type: string
                  model:
                    description: 'The model to start from: its name on the Hugging Face hub, or a folder or bucket URL with it or an adapter.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  revision:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: A branch, tag or commit of the model on the hub.
                  trustRemoteCode:
                    description: 'Runs the Python code that comes with the model. Pin `revision` with it. Default: False.'
                    type: boolean
                  chatTemplate:
                    maxLength: 32768
                    minLength: 1
                    type: string
                    description: 'Generation: the text of a Jinja chat template, in place of the model''s own. The export has it.'
                  data:
                    properties:
                      train:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: A file, folder, glob, bucket URL or `hf://owner/name[/config][:split]`. Evaluating alone needs none.
                      eval:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: The evaluation data, given like `train`. With neither this nor `evalFraction`, no evaluation is done.
                      trainFiles:
                        items:
                          maxLength: 1024
                          minLength: 1
                          type: string
                        maxItems: 100
                        minItems: 1
                        type: array
                        description: Several locations, in place of `train`. They are read in this order.
                      evalFiles:
                        items:
                          maxLength: 1024
                          minLength: 1
                          type: string
                        maxItems: 100
                        minItems: 1
                        type: array
                        description: Several locations, in place of `eval`.
                      predict:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: Data with no labels, given like `train`. All nodes score it at the end, into `scored.jsonl` in the output.
                      evalFraction:
                        exclusiveMaximum: true
                        exclusiveMinimum: true
                        type: number
                        description: About this share of `train` is held out for evaluation. A row's side depends on its text and the seed alone.
                        minimum: 0
                        maximum: 1
                      maxTrainExamples:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Trains on a seeded random sample of this size, taken after the split.
                      maxEvalExamples:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Evaluates on a seeded random sample of this size, taken after the split.
                      columns:
                        properties:
                          question:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Question answering: the question.'
                          context:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Question answering: the passage that holds the answer.'
                          answers:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Question answering: the answers, each with `text` and `answer_start`.'
                          text:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Classification, multi-label, regression, token classification, embedding: the text. Generation: a text to learn in full.'
                          textPair:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Classification, multi-label, regression, embedding: the second text of a pair.'
                          label:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Classification: the class. Multi-label: the labels, in one column. Regression: the number. Embedding: how similar the two are.'
                          labels:
                            items:
                              x-kubernetes-int-or-string: true
                              minimum: 0
                              maxLength: 253
                              minLength: 1
                            maxItems: 1000
                            minItems: 2
                            type: array
                            description: 'Multi-label: a column of 0 and 1 for each label.'
                          tokens:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Token classification: a list of words.'
                          tags:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Token classification: a tag for each of them.'
                          entities:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Token classification: spans of its characters, each with a label.'
                          negative:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Embedding: a text that does not belong with the first.'
                          messages:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Generation: the turns of a conversation.'
                          tools:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Generation: the tools that the assistant may call.'
                          system:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Generation: the system prompt.'
                          prompt:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Generation: what the model is asked.'
                          input:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Generation: a text that follows the prompt, as in Alpaca.'
                          completion:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: 'Generation: the answer to the prompt.'
                          id:
                            x-kubernetes-int-or-string: true
                            minimum: 0
                            maxLength: 253
                            minLength: 1
                            description: What names an example in predictions.jsonl. Without one, its position in the file does.
                        type: object
                        description: The columns to read, each by name or by position from 0. Those left out are found by name.
                      header:
                        type: boolean
                        description: Whether a CSV or TSV file has a row of column names. Unset, the file's first rows decide.
                      encoding:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'Of text files, by Python''s name for it, such as `cp1250`. Unset: UTF-8. A byte-order mark overrides it.'
                      unlabelled:
                        items:
                          x-kubernetes-int-or-string: true
                          maxLength: 253
                        maxItems: 64
                        type: array
                        description: The labels that mark a row as having none, with `""` for a blank. With `[]`, -1 and N/A are classes.
                      blankAnswers:
                        enum:
                        - unanswerable
                        - unlabelled
                        type: string
                        description: 'Question answering: whether a blank answer means that the context has none, or that the row is to be skipped.'
                      labelNames:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 1000
                        minItems: 2
                        type: array
                        description: Names for the labels or tags 0, 1 and so on, or the order of those that are words.
                      labelSeparator:
                        maxLength: 8
                        minLength: 1
                        type: string
                        description: 'Multi-label: what stands between the labels in a text such as `billing,refund`.'
                      positiveLabel:
                        x-kubernetes-int-or-string: true
                        maxLength: 253
                        minLength: 1
                        description: 'Classification: the class of a binary F1. Unset: 1, true, yes, pos, the second name, or else the rarer.'
                      systemPrompt:
                        maxLength: 16384
                        minLength: 1
                        type: string
                        description: 'Generation: the system prompt of the rows that have none.'
                      cacheDir:
                        maxLength: 1024
                        minLength: 1
                        type: string
                        description: A folder on a volume that keeps hub downloads and tokenised data, for restarts and for other jobs.
                    type: object
                    x-kubernetes-validations:
                    - message: 'train cannot be a URL other than s3://, gs://, az://, hf://: put the files on a volume'
                      rule: "!has(self.train) || !self.train.contains('://') || self.train.startsWith('s3://') || self.train.startsWith('gs://') || self.train.startsWith('az://') || self.train.startsWith('hf://')"
                    - message: 'eval cannot be a URL other than s3://, gs://, az://, hf://: put the files on a volume'
                      rule: "!has(self.eval) || !self.eval.contains('://') || self.eval.startsWith('s3://') || self.eval.startsWith('gs://') || self.eval.startsWith('az://') || self.eval.startsWith('hf://')"
                    - message: 'predict cannot be a URL other than s3://, gs://, az://, hf://: put the files on a volume'
                      rule: "!has(self.predict) || !self.predict.contains('://') || self.predict.startsWith('s3://') || self.predict.startsWith('gs://') || self.predict.startsWith('az://') || self.predict.startsWith('hf://')"
                    - message: 'cacheDir cannot be a URL: put the files on a volume'
                      rule: "!has(self.cacheDir) || !self.cacheDir.contains('://')"
                    - message: 'trainFiles cannot have a URL other than s3://, gs://, az://, hf://: put the files on a volume'
                      rule: "!has(self.trainFiles) || self.trainFiles.all(at, !at.contains('://') || at.startsWith('s3://') || at.startsWith('gs://') || at.startsWith('az://') || at.startsWith('hf://'))"
                    - message: 'evalFiles cannot have a URL other than s3://, gs://, az://, hf://: put the files on a volume'
                      rule: "!has(self.evalFiles) || self.evalFiles.all(at, !at.contains('://') || at.startsWith('s3://') || at.startsWith('gs://') || at.startsWith('az://') || at.startsWith('hf://'))"
                    - message: set train or trainFiles, not both
                      rule: "!(has(self.train) && has(self.trainFiles))"
                    - message: set eval or evalFiles, not both
                      rule: "!(has(self.eval) && has(self.evalFiles))"
                    - message: set eval or evalFraction, not both
                      rule: "!(has(self.eval) && has(self.evalFraction))"
                    - message: set evalFiles or evalFraction, not both
                      rule: "!(has(self.evalFiles) && has(self.evalFraction))"
                    - message: maxEvalExamples needs eval or evalFraction
                      rule: "!has(self.maxEvalExamples) || has(self.eval) || has(self.evalFiles) || has(self.evalFraction)"
                    description: The examples to train and evaluate on.
                  training:
                    properties:
                      epochs:
                        description: 'Passes over the training data. 0 only evaluates. Default: 3.'
                        maximum: 10000
                        minimum: 0
                        type: number
                      maxSteps:
                        maximum: 2147483647
                        minimum: 0
                        type: integer
                        description: Optimizer steps, in place of `epochs`. 0 only evaluates.
                      globalBatchSize:
                        description: 'Rows in one optimizer step, over all processes. For embeddings, pairs. Default: 32.'
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      microBatchSize:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: The most rows in one pass of one process. It changes the memory needed, not the gradient.
                      learningRate:
                        description: 'The peak learning rate of AdamW. Default: 5e-05.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      weightDecay:
                        description: 'AdamW''s weight decay. Biases and normalisation weights have none. Default: 0.01.'
                        minimum: 0
                        type: number
                      warmupRatio:
                        description: 'The share of the steps over which the learning rate rises to its peak. Default: 0.'
                        maximum: 1
                        minimum: 0
                        type: number
                      schedule:
                        description: 'How the learning rate falls after the warm-up. Default: linear.'
                        enum:
                        - linear
                        - cosine
                        - constant
                        type: string
                      maxGradNorm:
                        description: 'Gradients are clipped to this norm. 0 turns clipping off. Default: 1.'
                        minimum: 0
                        type: number
                      maxLength:
                        maximum: 1000000
                        minimum: 16
                        type: integer
                        description: 'Tokens in a row. Unset: 384 for question answering, 2048 for generation, else 512, or the model''s limit.'
                      docStride:
                        maximum: 1000000
                        minimum: 0
                        type: integer
                        description: 'Tokens that two windows of a long text share. Unset: 128, or a third of a shorter row.'
                      maxAnswerLength:
                        maximum: 1000000
                        minimum: 1
                        type: integer
                        description: 'Question answering: tokens in a predicted answer. Unset: enough for 99% of the training answers, at least 30.'
                      balanceClasses:
                        type: boolean
                        description: Weights the loss of each class by how rare it is in the training data.
                      classWeights:
                        maxProperties: 1000
                        type: object
                        description: Weights for the loss, by label. A label that is left out has the weight 1.
                        additionalProperties:
                          exclusiveMinimum: true
                          maximum: 1000000.0
                          type: number
                          minimum: 0
                      dropout:
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        description: Replaces every dropout probability of the model.
                        maximum: 1
                      precision:
                        description: 'Of the training passes. `auto` is the fastest that the hardware has natively. Trained weights stay in fp32. Default: auto.'
                        enum:
                        - auto
                        - fp32
                        - bf16
                        - fp16
                        type: string
                      gradientCheckpointing:
                        type: boolean
                        description: Computes activations again in the backward pass, to save memory. Unset, it is on when memory needs it.
                      sharding:
                        description: "`none` is DDP and `full` is FSDP2. `auto` shards when the model and its optimizer do not fit one device. Default: auto."
                        enum:
                        - auto
                        - none
                        - full
                        type: string
                      seed:
                        description: 'Seeds the split, the samples, the order of rows, the new head and dropout. Default: 42.'
                        maximum: 4294967295
                        minimum: 0
                        type: integer
                      logEverySteps:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Steps between two lines in the log. Unset, there is a line every 10 seconds.
                      evalEverySteps:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Steps between two evaluations. Unset, there is one after each epoch. There is always one at the end.
                      saveEverySteps:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Steps between two checkpoints. Unset, there is one every 2 to 10 minutes.
                      keepCheckpoints:
                        description: 'How many of the latest checkpoints stay. The best one is kept besides. Default: 3.'
                        maximum: 1000
                        minimum: 1
                        type: integer
                      bestMetric:
                        enum:
                        - loss
                        - exact_match
                        - f1
                        - character_f1
                        - accuracy
                        - matthews_correlation
                        - precision
                        - recall
                        - macro_f1
                        - roc_auc
                        - average_precision
                        - mse
                        - mae
                        - pearson
                        - spearman
                        - recall_at_1
                        - mrr_at_10
                        - ndcg_at_10
                        - perplexity
                        - token_accuracy
                        - rouge_l
                        type: string
                        description: 'Exports the model that scored best on this: for `perplexity` and errors, lowest. Unset, the last model.'
                      earlyStoppingPatience:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: Ends training after this many evaluations in a row that do not improve `bestMetric`.
                    type: object
                    x-kubernetes-validations:
                    - message: set epochs or maxSteps, not both
                      rule: "!(has(self.epochs) && has(self.maxSteps))"
                    - message: set balanceClasses or classWeights, not both
                      rule: "!(has(self.balanceClasses) && has(self.classWeights))"
                    - message: docStride must be less than maxLength
                      rule: "!has(self.docStride) || !has(self.maxLength) || self.docStride < self.maxLength"
                    - message: earlyStoppingPatience needs bestMetric
                      rule: "!has(self.earlyStoppingPatience) || has(self.bestMetric)"
                    description: The settings of the optimizer and the batches.
                  lora:
                    properties:
                      rank:
                        description: 'The rank of each layer''s update. Default: 16.'
                        maximum: 1024
                        minimum: 1
                        type: integer
                      alpha:
                        description: 'The update is scaled by `alpha` over `rank`. Default: 32.'
                        exclusiveMinimum: true
                        maximum: 1000000.0
                        type: number
                        minimum: 0
                      dropout:
                        description: 'Of the adapters'' inputs. Default: 0.'
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      targetModules:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 100
                        minItems: 1
                        type: array
                        description: 'The linear layers to adapt, by the ends of their names, such as `q_proj`. Unset: all but a head and a router.'
                    type: object
                    description: 'Trains only low-rank adapters and any head, by default at a `learningRate` of 0.0002. `lora: {}` is enough.'
                  quantization:
                    type: string
                    description: Holds the frozen linear layers in 4 bits (QLoRA).
                    enum:
                    - nf4
                  generation:
                    properties:
                      maxNewTokens:
                        description: 'The most tokens in an answer. Default: 256.'
                        maximum: 1000000
                        minimum: 1
                        type: integer
                    type: object
                    description: 'Generation: each evaluation also generates answers, greedily, for `exact_match` and `rouge_l`.'
                  export:
                    properties:
                      onnx:
                        description: 'Also writes `model/onnx/model.onnx`, and checks it in onnxruntime. Default: False.'
                        type: boolean
                      merge:
                        description: 'With `lora`, writes the merged `model/` beside `adapter/`. Default: True.'
                        type: boolean
                    type: object
                    x-kubernetes-validations:
                    - message: onnx needs the merged model
                      rule: "!(has(self.onnx) && self.onnx && has(self.merge) && !self.merge)"
                    description: The forms in which the model is written to the output.
                required:
                - task
                - model
                - data
                type: object
                x-kubernetes-validations:
                - message: 'model cannot be a URL other than s3://, gs://, az://: put the files on a volume'
                  rule: "!has(self.model) || !self.model.contains('://') || self.model.startsWith('s3://') || self.model.startsWith('gs://') || self.model.startsWith('az://')"
                - message: data.train is needed, unless data.eval is set and training.epochs is 0
                  rule: has(self.data.train) || has(self.data.trainFiles) || ((has(self.data.eval) || has(self.data.evalFiles)) && has(self.training) && (has(self.training.epochs) && self.training.epochs == 0.0 || has(self.training.maxSteps) && self.training.maxSteps == 0))
                - message: training.bestMetric and training.evalEverySteps need data.eval or data.evalFraction
                  rule: has(self.data.eval) || has(self.data.evalFiles) || has(self.data.evalFraction) || !has(self.training) || !(has(self.training.bestMetric) || has(self.training.evalEverySteps))
                - message: set data.columns.label or data.columns.labels, not both
                  rule: "!(has(self.data.columns) && has(self.data.columns.label) && has(self.data.columns.labels))"
                - message: 'quantization and export.merge: false need lora'
                  rule: has(self.lora) || !(has(self.quantization) || has(self.export) && has(self.export.merge) && !self.export.merge)
                - message: 'a quantized model cannot be sharded: leave out quantization or training.sharding'
                  rule: "!(has(self.quantization) && has(self.training) && has(self.training.sharding) && self.training.sharding == 'full')"
                - message: export.onnx is for encoders, and not for the task text-generation
                  rule: "!(self.task == 'text-generation' && has(self.export) && has(self.export.onnx) && self.export.onnx)"
                - message: chatTemplate is only for the task text-generation
                  rule: "!has(self.chatTemplate) || self.task in ['text-generation']"
                - message: generation is only for the task text-generation
                  rule: "!has(self.generation) || self.task in ['text-generation']"
                - messageExpression: "!(self.task != 'question-answering' || self.training.bestMetric in ['loss', 'exact_match', 'f1', 'character_f1']) ? 'training.bestMetric for question-answering must be one of loss, exact_match, f1, character_f1' : !(self.task != 'text-classification' || self.training.bestMetric in ['loss', 'accuracy', 'f1', 'matthews_correlation', 'precision', 'recall', 'macro_f1', 'roc_auc', 'average_precision']) ? 'training.bestMetric for text-classification must be one of loss, accuracy, f1, matthews_correlation, precision, recall, macro_f1, roc_auc, average_precision' : !(self.task != 'multi-label-classification' || self.training.bestMetric in ['loss', 'f1', 'macro_f1', 'precision', 'recall']) ? 'training.bestMetric for multi-label-classification must be one of loss, f1, macro_f1, precision, recall' : !(self.task != 'text-regression' || self.training.bestMetric in ['loss', 'mse', 'mae', 'pearson', 'spearman']) ? 'training.bestMetric for text-regression must be one of loss, mse, mae, pearson, spearman' : !(self.task != 'token-classification' || self.training.bestMetric in ['loss', 'f1', 'precision', 'recall', 'accuracy']) ? 'training.bestMetric for token-classification must be one of loss, f1, precision, recall, accuracy' : !(self.task != 'embedding' || self.training.bestMetric in ['loss', 'recall_at_1', 'mrr_at_10', 'ndcg_at_10', 'spearman', 'pearson']) ? 'training.bestMetric for embedding must be one of loss, recall_at_1, mrr_at_10, ndcg_at_10, spearman, pearson' : 'training.bestMetric for text-generation must be one of loss, perplexity, token_accuracy, exact_match, rouge_l'"
                  rule: "!(has(self.training) && has(self.training.bestMetric)) || (self.task != 'question-answering' || self.training.bestMetric in ['loss', 'exact_match', 'f1', 'character_f1']) && (self.task != 'text-classification' || self.training.bestMetric in ['loss', 'accuracy', 'f1', 'matthews_correlation', 'precision', 'recall', 'macro_f1', 'roc_auc', 'average_precision']) && (self.task != 'multi-label-classification' || self.training.bestMetric in ['loss', 'f1', 'macro_f1', 'precision', 'recall']) && (self.task != 'text-regression' || self.training.bestMetric in ['loss', 'mse', 'mae', 'pearson', 'spearman']) && (self.task != 'token-classification' || self.training.bestMetric in ['loss', 'f1', 'precision', 'recall', 'accuracy']) && (self.task != 'embedding' || self.training.bestMetric in ['loss', 'recall_at_1', 'mrr_at_10', 'ndcg_at_10', 'spearman', 'pearson']) && (self.task != 'text-generation' || self.training.bestMetric in ['loss', 'perplexity', 'token_accuracy', 'exact_match', 'rouge_l'])"
                - messageExpression: "!(!has(self.data.blankAnswers) || self.task in ['question-answering']) ? 'data.blankAnswers is only for the task question-answering' : !(!has(self.data.labelNames) || self.task in ['text-classification', 'multi-label-classification', 'token-classification']) ? 'data.labelNames is only for the task text-classification or multi-label-classification or token-classification' : !(!has(self.data.positiveLabel) || self.task in ['text-classification']) ? 'data.positiveLabel is only for the task text-classification' : !(!has(self.data.unlabelled) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'token-classification', 'embedding']) ? 'data.unlabelled is only for the task text-classification or multi-label-classification or text-regression or token-classification or embedding' : !(!has(self.data.labelSeparator) || self.task in ['multi-label-classification']) ? 'data.labelSeparator is only for the task multi-label-classification' : 'data.systemPrompt is only for the task text-generation'"
                  rule: "!(has(self.data)) || (!has(self.data.blankAnswers) || self.task in ['question-answering']) && (!has(self.data.labelNames) || self.task in ['text-classification', 'multi-label-classification', 'token-classification']) && (!has(self.data.positiveLabel) || self.task in ['text-classification']) && (!has(self.data.unlabelled) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'token-classification', 'embedding']) && (!has(self.data.labelSeparator) || self.task in ['multi-label-classification']) && (!has(self.data.systemPrompt) || self.task in ['text-generation'])"
                - messageExpression: "!(!has(self.training.docStride) || self.task in ['question-answering', 'token-classification']) ? 'training.docStride is only for the task question-answering or token-classification' : !(!has(self.training.maxAnswerLength) || self.task in ['question-answering']) ? 'training.maxAnswerLength is only for the task question-answering' : !(!has(self.training.balanceClasses) || self.task in ['text-classification', 'multi-label-classification']) ? 'training.balanceClasses is only for the task text-classification or multi-label-classification' : 'training.classWeights is only for the task text-classification or multi-label-classification'"
                  rule: "!(has(self.training)) || (!has(self.training.docStride) || self.task in ['question-answering', 'token-classification']) && (!has(self.training.maxAnswerLength) || self.task in ['question-answering']) && (!has(self.training.balanceClasses) || self.task in ['text-classification', 'multi-label-classification']) && (!has(self.training.classWeights) || self.task in ['text-classification', 'multi-label-classification'])"
                - messageExpression: "!(!has(self.data.columns.question) || self.task in ['question-answering']) ? 'data.columns.question is only for the task question-answering' : !(!has(self.data.columns.context) || self.task in ['question-answering']) ? 'data.columns.context is only for the task question-answering' : !(!has(self.data.columns.answers) || self.task in ['question-answering']) ? 'data.columns.answers is only for the task question-answering' : !(!has(self.data.columns.text) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'token-classification', 'embedding', 'text-generation']) ? 'data.columns.text is only for the task text-classification or multi-label-classification or text-regression or token-classification or embedding or text-generation' : !(!has(self.data.columns.textPair) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'embedding']) ? 'data.columns.textPair is only for the task text-classification or multi-label-classification or text-regression or embedding' : !(!has(self.data.columns.label) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'embedding']) ? 'data.columns.label is only for the task text-classification or multi-label-classification or text-regression or embedding' : !(!has(self.data.columns.labels) || self.task in ['multi-label-classification']) ? 'data.columns.labels is only for the task multi-label-classification' : !(!has(self.data.columns.tokens) || self.task in ['token-classification']) ? 'data.columns.tokens is only for the task token-classification' : !(!has(self.data.columns.tags) || self.task in ['token-classification']) ? 'data.columns.tags is only for the task token-classification' : !(!has(self.data.columns.entities) || self.task in ['token-classification']) ? 'data.columns.entities is only for the task token-classification' : !(!has(self.data.columns.negative) || self.task in ['embedding']) ? 'data.columns.negative is only for the task embedding' : !(!has(self.data.columns.messages) || self.task in ['text-generation']) ? 'data.columns.messages is only for the task text-generation' : !(!has(self.data.columns.tools) || self.task in ['text-generation']) ? 'data.columns.tools is only for the task text-generation' : !(!has(self.data.columns.system) || self.task in ['text-generation']) ? 'data.columns.system is only for the task text-generation' : !(!has(self.data.columns.prompt) || self.task in ['text-generation']) ? 'data.columns.prompt is only for the task text-generation' : !(!has(self.data.columns.input) || self.task in ['text-generation']) ? 'data.columns.input is only for the task text-generation' : 'data.columns.completion is only for the task text-generation'"
                  rule: "!(has(self.data) && has(self.data.columns)) || (!has(self.data.columns.question) || self.task in ['question-answering']) && (!has(self.data.columns.context) || self.task in ['question-answering']) && (!has(self.data.columns.answers) || self.task in ['question-answering']) && (!has(self.data.columns.text) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'token-classification', 'embedding', 'text-generation']) && (!has(self.data.columns.textPair) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'embedding']) && (!has(self.data.columns.label) || self.task in ['text-classification', 'multi-label-classification', 'text-regression', 'embedding']) && (!has(self.data.columns.labels) || self.task in ['multi-label-classification']) && (!has(self.data.columns.tokens) || self.task in ['token-classification']) && (!has(self.data.columns.tags) || self.task in ['token-classification']) && (!has(self.data.columns.entities) || self.task in ['token-classification']) && (!has(self.data.columns.negative) || self.task in ['embedding']) && (!has(self.data.columns.messages) || self.task in ['text-generation']) && (!has(self.data.columns.tools) || self.task in ['text-generation']) && (!has(self.data.columns.system) || self.task in ['text-generation']) && (!has(self.data.columns.prompt) || self.task in ['text-generation']) && (!has(self.data.columns.input) || self.task in ['text-generation']) && (!has(self.data.columns.completion) || self.task in ['text-generation'])"
                description: The task, the model, the data and the training settings.
              script:
                properties:
                  source:
                    maxLength: 100000
                    minLength: 1
                    type: string
                    description: Python text, which every process runs as `main.py`.
                  command:
                    items:
                      maxLength: 4096
                      pattern: "^[^\\x00]*$"
                      type: string
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: A program in the image and its arguments, in place of `source`. No shell reads it.
                  args:
                    items:
                      maxLength: 4096
                      pattern: "^[^\\x00]*$"
                      type: string
                    maxItems: 64
                    type: array
                    description: 'Arguments for `source` or `command`. They are plain text: `$(NAME)` is not expanded.'
                  packages:
                    items:
                      maxLength: 512
                      pattern: "^[^-\\x00-\\x20][^\\x00-\\x1f]*$"
                      type: string
                    maxItems: 64
                    type: array
                    description: pip requirements that each node installs at its start.
                  files:
                    maxProperties: 64
                    type: object
                    description: Text files by relative name, written beside the source and importable from it.
                    additionalProperties:
                      maxLength: 100000
                      type: string
                  project:
                    properties:
                      digest:
                        description: The SHA-256 of the snapshot, which is a ZIP archive.
                        maxLength: 64
                        pattern: "^[0-9a-f]{64}$"
                        type: string
                      parts:
                        description: The number of ConfigMaps that the archive is cut into.
                        maximum: 32
                        minimum: 1
                        type: integer
                    required:
                    - digest
                    - parts
                    type: object
                    description: A snapshot of a project folder, which each node unpacks and runs in. `finetune submit --code` sets it.
                  workingDir:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: The folder to run in. Unset, it is that of the source, the files and the project, or without any the image's.
                  independentRanks:
                    type: boolean
                    description: Lets ranks take optimizer steps without having joined each other, as when each trains a model of its own.
                type: object
                x-kubernetes-validations:
                - message: set source or command, not both
                  rule: "!(has(self.source) && has(self.command))"
                - message: source or command is needed
                  rule: has(self.source) || has(self.command)
                - message: project needs a command, and cannot have a source
                  rule: "!has(self.project) || !has(self.source)"
                - message: files cannot hold main.py beside source, which is written under that name
                  rule: "!has(self.source) || !has(self.files) || !('main.py' in self.files)"
                - message: 'source and files together must have at most 100000 characters: put more in an image, in a package or on a volume'
                  rule: "(has(self.source) ? self.source.size() : 0) + (has(self.files) ? self.files.map(name, self.files[name].size()).sum() : 0) <= 100000"
                - message: files needs relative names such as lib/model.py, of letters, digits, _, - and dots
                  rule: "!has(self.files) || self.files.all(name, name.matches('^[A-Za-z0-9_][-A-Za-z0-9_.]{0,99}(/[A-Za-z0-9_][-A-Za-z0-9_.]{0,99}){0,7}$'))"
                description: Your own code, in place of a recipe.
              runtime:
                maxLength: 253
                pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                type: string
                description: A FineTuneRuntime. Unset, it is the default one for the accelerator in `resources`.
              image:
                maxLength: 512
                pattern: "^[!-~]+$"
                type: string
                description: Replaces the runtime's image.
              nodes:
                default: 1
                description: The number of pods.
                maximum: 4096
                minimum: 1
                type: integer
              minNodes:
                maximum: 4096
                minimum: 1
                type: integer
                description: The job trains while it has this many nodes, and grows back to `nodes` when it can. Unset, it needs all.
              restartStrategy:
                enum:
                - InPlace
                - Recreate
                type: string
                description: Whether a restart keeps the healthy pods. Unset, it does for a recipe, and for a script only with `minNodes`.
              processesPerNode:
                x-kubernetes-int-or-string: true
                maximum: 256
                minimum: 1
                pattern: "^auto$"
                default: auto
                description: Training processes in each pod. `auto` is one for each GPU, or one on a CPU.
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
                description: The resources of each node, as in a pod, merged over the runtime's.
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
                description: 'The trainer''s environment variables. Values are plain text: `$(NAME)` is not expanded.'
              secrets:
                items:
                  maxLength: 253
                  pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                  type: string
                maxItems: 16
                type: array
                description: 'Secrets whose keys become the trainer''s variables: the credentials of buckets, package indexes and trackers.'
              serviceAccountName:
                maxLength: 253
                pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                type: string
                description: The pods' service account. Unless it is `default`, the runtime or the chart must allow it.
              volumes:
                items:
                  properties:
                    name:
                      description: The volume's name in the pod, and for `finetune run --volume`.
                      maxLength: 63
                      pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"
                      type: string
                    claimName:
                      description: A PersistentVolumeClaim in the job's namespace.
                      maxLength: 253
                      pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                      type: string
                    mountPath:
                      description: The absolute path at which every node sees the volume.
                      maxLength: 1024
                      pattern: "^/.+"
                      type: string
                    subPath:
                      maxLength: 1024
                      minLength: 1
                      type: string
                      description: Mounts this folder of the volume in place of its root.
                    readOnly:
                      type: boolean
                      description: Mounts the volume read-only.
                    parallelstore:
                      properties:
                        cpuLimit:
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
                          description: The CPU limit of the driver's sidecar. 0 lifts the limit.
                        memoryLimit:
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
                          description: The memory limit of the driver's sidecar. 0 lifts the limit.
                      type: object
                      description: Marks the PVC as a Parallelstore instance, whose driver adds a sidecar. `{}` is enough.
                  required:
                  - name
                  - claimName
                  - mountPath
                  type: object
                maxItems: 32
                type: array
                x-kubernetes-list-map-keys:
                - name
                x-kubernetes-list-type: map
                description: PVCs to mount on every node.
              output:
                maxLength: 1024
                minLength: 1
                type: string
                description: A folder on a volume, or a bucket URL, for the model and checkpoints. A recipe that trains needs one. It may hold `$(FINETUNE_JOB)` and `$(FINETUNE_RUN)`. With the latter, editing the recipe or script starts a new run.
                x-kubernetes-validations:
                - message: can hold only the variables $(FINETUNE_JOB) and $(FINETUNE_RUN), spelt just so
                  optionalOldSelf: true
                  rule: "(oldSelf.hasValue() && oldSelf.value() == self) || !self.replace('$(FINETUNE_JOB)', '').replace('$(FINETUNE_RUN)', '').matches('[$][({A-Za-z_]')"
              ifOutputExists:
                enum:
                - Fail
                - Overwrite
                - Reuse
                type: string
                description: 'When `output` holds a run with other settings: `Fail` (if unset), `Overwrite` it, or for a script `Reuse` it.'
              discardOutput:
                type: boolean
                description: Lets a recipe train with no `output`. The model is then thrown away, and a restart begins at step 0.
              tracking:
                properties:
                  tensorboard:
                    type: boolean
                    description: Writes TensorBoard's event files to `tensorboard/` in the output.
                  mlflow:
                    properties:
                      uri:
                        description: The tracking server, such as `http://mlflow.mlflow:5000`.
                        maxLength: 1024
                        pattern: "^https?://[!-~]+$"
                        type: string
                      experiment:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The experiment's name. It is made if it is missing. Unset, it is the job's name.
                    required:
                    - uri
                    type: object
                    x-kubernetes-validations:
                    - message: 'uri cannot hold a password: put MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD in a Secret'
                      rule: "!self.uri.contains('@')"
                    description: Logs the parameters, the metrics and the model to MLflow, as one run across restarts.
                type: object
                description: Sends the metrics to TensorBoard or MLflow.
              queue:
                maxLength: 63
                pattern: "^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$"
                type: string
                description: A Kueue LocalQueue in the job's namespace. The job waits there until there is quota for all its nodes.
              suspend:
                type: boolean
                description: True saves a checkpoint and frees the pods, and false or unset resumes from there.
              runId:
                maxLength: 253
                type: string
                description: Any text. Changing it starts a new run, also of a finished job.
              backoffLimit:
                default: 3
                description: Retries for the job's own faults. Evicted and deleted pods cost none.
                maximum: 1000
                minimum: 0
                type: integer
              activeDeadlineSeconds:
                maximum: 2147483647
                minimum: 1
                type: integer
                description: Fails the job once its attempts have held nodes for this long. Time queued or suspended does not count.
              startupDeadlineSeconds:
                default: 1800
                description: Ends an attempt whose ranks have not all joined this long after its first pod found a node.
                maximum: 2147483647
                minimum: 1
                type: integer
              stallTimeoutSeconds:
                default: 1800
                description: Ends an attempt that makes no progress for this long, with every rank's stack in the log.
                maximum: 2147483647
                minimum: 1
                type: integer
              terminationGracePeriodSeconds:
                default: 120
                description: The time that a pod has to save a checkpoint when it is told to stop.
                maximum: 2147483647
                minimum: 0
                type: integer
              podRetentionSeconds:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: Removes the pods and the Service this long after the job has finished. Unset, they stay for their logs.
              ttlSecondsAfterFinished:
                maximum: 2147483647
                minimum: 0
                type: integer
                description: Deletes the job this long after it has finished, and leaves its output. GitOps would create it again.
              networkPolicy:
                type: boolean
                description: From the next attempt on, whether a NetworkPolicy keeps other pods out. Unset, the chart decides.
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
                description: Merged over the runtime's template, lists by `name`.
            type: object
            x-kubernetes-validations:
            - message: set recipe or script, not both
              rule: "!(has(self.recipe) && has(self.script))"
            - message: spec.recipe or spec.script is needed
              rule: has(self.recipe) || has(self.script)
            - message: 'ifOutputExists: Reuse is for a script. For a recipe, use Overwrite or another output'
              rule: "!has(self.recipe) || !has(self.ifOutputExists) || self.ifOutputExists != 'Reuse'"
            - message: 'output cannot be a URL other than s3://, gs://, az://: put the files on a volume'
              rule: "!has(self.output) || !self.output.contains('://') || self.output.startsWith('s3://') || self.output.startsWith('gs://') || self.output.startsWith('az://')"
            - message: tracking.tensorboard needs output, which is where it writes
              rule: has(self.output) || !has(self.tracking) || !has(self.tracking.tensorboard) || !self.tracking.tensorboard
            - message: volumes has one mountPath twice
              rule: "!has(self.volumes) || self.volumes.all(a, self.volumes.exists_one(b, a.mountPath == b.mountPath))"
            - message: 'a changed recipe or script would write to the same output: end output with /$(FINETUNE_RUN), so that each run has a folder of its own, or also change runId'
              rule: "!(has(self.runId) ? has(oldSelf.runId) && self.runId == oldSelf.runId : !has(oldSelf.runId)) || !(has(self.output) ? has(oldSelf.output) && self.output == oldSelf.output : !has(oldSelf.output)) || ((has(self.recipe) ? has(oldSelf.recipe) && self.recipe == oldSelf.recipe : !has(oldSelf.recipe)) && (has(self.script) ? has(oldSelf.script) && self.script == oldSelf.script : !has(oldSelf.script))) || (has(self.output) && self.output.contains('$(FINETUNE_RUN)'))"
            - message: output and volumes can change only together with runId, the recipe or the script, which starts a new run
              rule: "!(has(self.runId) ? has(oldSelf.runId) && self.runId == oldSelf.runId : !has(oldSelf.runId)) || ((has(self.output) ? has(oldSelf.output) && self.output == oldSelf.output : !has(oldSelf.output)) && (has(self.volumes) ? has(oldSelf.volumes) && self.volumes == oldSelf.volumes : !has(oldSelf.volumes))) || !((has(self.recipe) ? has(oldSelf.recipe) && self.recipe == oldSelf.recipe : !has(oldSelf.recipe)) && (has(self.script) ? has(oldSelf.script) && self.script == oldSelf.script : !has(oldSelf.script)))"
            - messageExpression: "!(self.minNodes <= (has(self.nodes) ? self.nodes : 1)) ? 'minNodes cannot be more than nodes' : !(has(self.output)) ? 'minNodes needs output, since the job changes its size through a checkpoint' : !(!has(self.queue)) ? 'minNodes cannot be set with queue, which admits all nodes or none' : 'minNodes needs restartStrategy: InPlace, or none'"
              rule: "!(has(self.minNodes)) || (self.minNodes <= (has(self.nodes) ? self.nodes : 1)) && (has(self.output)) && (!has(self.queue)) && (!has(self.restartStrategy) || self.restartStrategy == 'InPlace')"
            description: What to train, and on which machines.
          status:
            properties:
              observedGeneration:
                type: integer
                description: The generation of the spec that this status is about.
              phase:
                description: The job's state in one word.
                enum:
                - Pending
                - Running
                - Restarting
                - Suspended
                - Complete
                - Failed
                type: string
              conditions:
                description: "`Running` always gives the present cause. `Complete` or `Failed` joins it at the end."
                items:
                  properties:
                    type:
                      description: "`Running`, `Suspended`, `Complete` or `Failed`, and for Flux and Helm `Reconciling` or `Stalled`."
                      type: string
                    status:
                      description: Whether the condition holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: The cause, as one word for programs.
                      type: string
                    message:
                      description: The cause, for people.
                      type: string
                    lastTransitionTime:
                      description: When `status` last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation of the spec that the condition is about.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
              run:
                type: string
                description: 'The name of the run that this status is about: a digest of `runId` and the recipe or script.'
              runId:
                type: string
                description: That run's `spec.runId`.
              output:
                type: string
                description: That run's output, with the variables filled in.
              runs:
                items:
                  properties:
                    run:
                      description: The run's name.
                      type: string
                    runId:
                      description: Its `spec.runId`.
                      type: string
                    phase:
                      description: How it ended. `Stopped` means that an edit started another run first.
                      enum:
                      - Complete
                      - Failed
                      - Stopped
                      type: string
                    output:
                      type: string
                      description: Its output.
                    model:
                      type: string
                      description: The folder of its model, unless a later run has used the same output.
                    metrics:
                      type: object
                      description: That model's scores.
                      additionalProperties:
                        type: number
                    startTime:
                      format: date-time
                      type: string
                      description: When its first attempt began.
                    completionTime:
                      format: date-time
                      type: string
                      description: When it completed or failed.
                  required:
                  - run
                  - phase
                  type: object
                type: array
                description: The latest 10 earlier runs, newest first.
              microBatchLimit:
                type: integer
                description: 'Since a GPU ran out of memory: the most tokens in a micro-batch, or with `microBatchSize` the most rows.'
              isQueuedByDefault:
                type: boolean
                description: Kueue takes the pods though the job names no queue.
              runtime:
                properties:
                  name:
                    description: The FineTuneRuntime.
                    type: string
                  request:
                    description: What the job asked for.
                    type: string
                  pinned:
                    description: A trainer has started, so the runtime is chosen again only when `request` changes.
                    type: boolean
                  spec:
                    description: The runtime's spec when it was chosen.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                required:
                - name
                - request
                - spec
                type: object
                description: The runtime as it was when the first trainer started, so that editing it changes no running job.
              startTime:
                format: date-time
                type: string
                description: When the run's first attempt began.
              completionTime:
                format: date-time
                type: string
                description: When the job completed or failed.
              retryTime:
                format: date-time
                type: string
                description: When the next attempt may begin.
              restarts:
                description: Attempts of this run after its first.
                type: integer
              failures:
                description: Attempts of this run that count against `backoffLimit`.
                type: integer
              activeSeconds:
                type: integer
                description: For how long this run's ended attempts held nodes. It counts against `activeDeadlineSeconds`.
              lostSeconds:
                type: integer
                description: The time that this run's restarts and repeated steps have cost. Time suspended does not count.
              downSince:
                format: date-time
                type: string
                description: When an attempt ended, for as long as no later one is running.
              downSeconds:
                type: integer
                description: The part of `lostSeconds` that has been counted since `stepTimes` was reported.
              stepTimes:
                properties:
                  attempt:
                    description: The attempt that took these steps.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  firstStep:
                    description: The first step that it reported.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  firstTime:
                    description: When it did, in seconds since the epoch.
                    maximum: 1099511627776
                    minimum: 0
                    type: number
                  lastStep:
                    description: The latest step that it reported.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  lastTime:
                    description: When it did.
                    maximum: 1099511627776
                    minimum: 0
                    type: number
                required:
                - attempt
                - firstStep
                - firstTime
                - lastStep
                - lastTime
                type: object
                description: The latest steps, from which `lostSeconds` is worked out after a restart.
              furthestStep:
                type: integer
                description: The highest step that any attempt of this run has reached.
              setbacks:
                type: integer
                description: Attempts that have failed or been disrupted since `furthestStep` last rose. They lengthen the next wait.
              attempts:
                description: The latest 5 attempts.
                items:
                  properties:
                    number:
                      description: Counts from 1, and keeps counting in a new run.
                      type: integer
                    nodes:
                      description: The number of nodes that the attempt ran on.
                      type: integer
                    device:
                      description: "`cpu`, or the name of the accelerator."
                      type: string
                    deviceCount:
                      description: Accelerators on each node. On a CPU, the CPU limit, or without one the processes.
                      type: integer
                    specDigest:
                      description: Identifies the settings that the pods were made from.
                      type: string
                    gangScheduling:
                      type: string
                      description: The scheduler for which the attempt has a PodGroup.
                    launched:
                      description: Every pod has been seen, so one that is missing from now on was deleted.
                      type: boolean
                    keepsPodsOf:
                      type: integer
                      description: 'For a restart in place: the latest attempt that created all of its pods.'
                    pods:
                      items:
                        type: string
                      type: array
                      description: How the name of each node's pod ends, if the attempt is in place or elastic. Only the latest attempt has this.
                    isWaitingForNodes:
                      type: boolean
                      description: The attempt is elastic, and its nodes are not yet chosen.
                    offersPods:
                      type: boolean
                      description: The attempt has ended, and the next one may keep its healthy pods.
                    hasDeadNode:
                      type: boolean
                      description: It ended because a machine stopped answering.
                    resumedFromStep:
                      type: integer
                      description: The step of the checkpoint that the attempt resumed from.
                    startTime:
                      description: When the attempt began.
                      format: date-time
                      type: string
                    scheduledTime:
                      format: date-time
                      type: string
                      description: When its first pod had a node. The deadlines count from here.
                    endTime:
                      format: date-time
                      type: string
                      description: When it ended.
                    reason:
                      type: string
                      description: Why it ended, as one word.
                    message:
                      type: string
                      description: Why it ended, for people.
                    traceback:
                      type: string
                      description: Of the script's exception that ended it. A long one is cut in the middle, and is complete in the node's log.
                  required:
                  - number
                  - nodes
                  - device
                  - deviceCount
                  - specDigest
                  - startTime
                  type: object
                type: array
              readyNodes:
                description: Nodes whose trainer is running.
                type: integer
              nodes:
                description: At most 16 nodes, troubled ones first.
                items:
                  properties:
                    name:
                      description: "`node-0`, `node-1` and so on."
                      type: string
                    pod:
                      description: The node's pod in the latest attempt.
                      type: string
                    phase:
                      description: The state of the pod's `trainer` container.
                      enum:
                      - Pending
                      - Running
                      - Succeeded
                      - Failed
                      type: string
                    device:
                      description: "`cpu`, or the name of the accelerator."
                      type: string
                    deviceCount:
                      description: Accelerators on the node. On a CPU, the CPU limit, or without one the processes.
                      type: integer
                  required:
                  - name
                  - pod
                  - phase
                  - device
                  - deviceCount
                  type: object
                type: array
              progress:
                properties:
                  step:
                    description: Optimizer steps done.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  totalSteps:
                    description: Optimizer steps in all, or 0 if a script has not said.
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                  epoch:
                    description: Passes over the data so far.
                    type: number
                  loss:
                    type: number
                    description: The mean training loss of the last 10 steps.
                  examplesPerSecond:
                    type: number
                    description: The mean speed, over all nodes.
                  etaSeconds:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: The training time that is left at that speed.
                  checkpointStep:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: The step of the latest checkpoint.
                  resumedFromStep:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: The step of the checkpoint that this attempt resumed from.
                  metrics:
                    maxProperties: 32
                    type: object
                    description: The scores of a recipe's latest evaluation.
                    additionalProperties:
                      type: number
                  summary:
                    maxLength: 64
                    type: string
                    description: "`step/totalSteps`, for `kubectl get`."
                required:
                - step
                - totalSteps
                - epoch
                type: object
                description: How far training is.
              result:
                properties:
                  model:
                    maxLength: 2048
                    type: string
                    description: The folder of the exported model.
                  metrics:
                    maxProperties: 32
                    type: object
                    description: The model's scores on the evaluation examples.
                    additionalProperties:
                      type: number
                  positiveLabel:
                    maxLength: 256
                    type: string
                    description: With two classes, the one that `f1` is about.
                  step:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: 'The step that the model is from: the last one, or the best by `bestMetric`.'
                  trainExamples:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: Examples in the training set.
                  evalExamples:
                    maximum: 9007199254740992
                    minimum: 0
                    type: integer
                    description: Examples evaluated.
                  trainSeconds:
                    type: number
                    description: Wall time of the training steps, in all attempts. Loading, evaluating and saving are outside it.
                  value:
                    type: string
                    description: What a script reported as its value, in JSON.
                  valueInLog:
                    type: boolean
                    description: The value is too long for the status, and ends the log of node 0 instead.
                type: object
                description: What a complete job made.
              warnings:
                items:
                  properties:
                    reason:
                      description: The cause, as one word for programs.
                      maxLength: 64
                      pattern: "^[A-Za-z0-9]+$"
                      type: string
                    message:
                      description: What is disappointing, and what to change.
                      maxLength: 1000
                      type: string
                  required:
                  - reason
                  - message
                  type: object
                maxItems: 16
                type: array
                description: Why a result that is right may disappoint. Those about the data appear by the first step.
            type: object
            description: What has happened so far. The operator writes it.
            default:
              observedGeneration: -1
        required:
        - spec
        type: object
        x-kubernetes-validations:
        - message: metadata.name must have at most 63 characters
          rule: self.metadata.name.size() <= 63
        - message: 'spec.output holds this job''s finished work, and the edit would write over it: end output with /$(FINETUNE_RUN), so that each run has a folder of its own, or set ifOutputExists: Overwrite'
          rule: "!has(oldSelf.status) || !has(oldSelf.status.phase) || oldSelf.status.phase != 'Complete' || !has(self.spec.output) || self.spec.output.contains('$(FINETUNE_RUN)') || !(has(self.spec.output) ? has(oldSelf.spec.output) && self.spec.output == oldSelf.spec.output : !has(oldSelf.spec.output)) || (has(self.spec.ifOutputExists) && self.spec.ifOutputExists != 'Fail') || !(has(self.spec.volumes) ? has(oldSelf.spec.volumes) && self.spec.volumes == oldSelf.spec.volumes : !has(oldSelf.spec.volumes)) || (has(self.spec.runId) ? has(oldSelf.spec.runId) && self.spec.runId == oldSelf.spec.runId : !has(oldSelf.spec.runId)) || ((has(self.spec.recipe) ? has(oldSelf.spec.recipe) && self.spec.recipe == oldSelf.spec.recipe : !has(oldSelf.spec.recipe)) && (has(self.spec.script) ? has(oldSelf.spec.script) && self.spec.script == oldSelf.spec.script : !has(oldSelf.spec.script)))"
