# The chart replaces the two words in capitals by the labels of its monitors' targets.
groups:
  - name: finetune-operator
    rules:
      - alert: FineTuneOperatorHasNoLeader
        expr: absent(finetune_operator_leader{OPERATOR}) or max by (namespace, job) (finetune_operator_leader{OPERATOR}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of the operator leads, or none can be scraped.
          description: Training continues, but no job starts, restarts or changes its status.
      - alert: FineTuneOperatorApiErrors
        # The other codes answer a race, or a user's mistake.
        expr: sum by (namespace) (rate(finetune_operator_api_errors_total{OPERATOR, code=~"none|401|429|5.."}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The API server fails the operator's requests.
          description: '{{ $value | printf "%.2f" }} requests a second get no answer, 401, 429 or a server error.'
      - alert: FineTuneOperatorPassesFail
        expr: sum by (namespace) (rate(finetune_operator_reconcile_errors_total{OPERATOR}[5m])) > 0.05
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator keeps failing on at least one job.
          description: '{{ $value | printf "%.2f" }} passes a second fail. The log of the leader names the job and the error.'
      - alert: FineTuneOperatorFallsBehind
        # On a replica that stands by, every job waits.
        expr: max by (namespace) (finetune_operator_queue_depth{OPERATOR} and finetune_operator_leader{OPERATOR} == 1) > 50
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The operator cannot keep up with its jobs.
          description: '{{ $value }} jobs wait for a reconcile, so restarts and statuses are late.'
      - alert: FineTuneJobsCannotStart
        expr: max by (namespace, reason) (finetune_operator_waiting_jobs{OPERATOR, reason!="Queued"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Jobs wait for someone to fix the cause.
          description: 'Jobs that wait with the reason {{ $labels.reason }}: {{ $value }}.'
      - alert: FineTuneJobsRestartOften
        # Users ask for the reasons that are left out.
        expr: |-
          sum by (namespace, reason) (
            increase(finetune_operator_restarts_total{OPERATOR, reason!~"Suspended|SpecChanged|RuntimeChanged|Queued|NodesJoined"}[1h])
          ) > 10
        labels: {severity: warning}
        annotations:
          summary: Many attempts end early.
          description: 'About {{ $value | printf "%.0f" }} attempts ended with {{ $labels.reason }} in the last hour.'
      - alert: FineTuneJobsFailed
        expr: |-
          max by (namespace, job_namespace, finetune_job, reason) (
            finetune_operator_job_failure_timestamp_seconds{OPERATOR}
          ) > time() - 900
        labels: {severity: info}
        annotations:
          summary: A job has failed.
          description: '{{ $labels.job_namespace }}/{{ $labels.finetune_job }} failed with {{ $labels.reason }}.'
  - name: finetune-jobs
    rules:
      - alert: FineTuneJobIsNotAdvancing
        # After its last step, a job evaluates and exports.
        expr: |-
          max by (namespace, finetune_job) (
            finetune_trainer_step_age_seconds{TRAINERS} > 3600
            unless finetune_trainer_step{TRAINERS} >= finetune_trainer_total_steps{TRAINERS}
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job holds its nodes and takes no steps.
          description: '{{ $labels.namespace }}/{{ $labels.finetune_job }} has taken no step for {{ $value | humanizeDuration }}.'
      - alert: FineTuneCheckpointIsOld
        expr: max by (namespace, finetune_job) (finetune_trainer_checkpoint_age_seconds{TRAINERS}) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job would lose over an hour of training in a crash.
          description: '{{ $labels.namespace }}/{{ $labels.finetune_job }} has saved no checkpoint for {{ $value | humanizeDuration }}.'
      - alert: FineTuneJobCannotBeScraped
        expr: max by (namespace, finetune_job) (up{TRAINERS}) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus cannot scrape a running job.
          description: 'The other alerts are blind to {{ $labels.namespace }}/{{ $labels.finetune_job }}.'
