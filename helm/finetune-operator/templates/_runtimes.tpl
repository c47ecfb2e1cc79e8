{{/* The runtimes' part of the operator's configuration, as YAML. */}}
{{- define "finetune.runtimes" -}}
{{- $specs := dict }}
{{- $disabled := list }}
{{- range $name, $runtime := .Values.runtimes }}
  {{- if dig "enabled" true $runtime }}
    {{- $_ := set $specs $name (omit $runtime "enabled") }}
  {{- else }}
    {{- $disabled = append $disabled $name }}
  {{- end }}
{{- end }}

{{- $secrets := list }}
{{- range .Values.images.runtimePullSecrets }}
  {{- $secrets = append $secrets (dict "name" .) }}
{{- end }}

{{- $bundled := dict }}
{{- range .Files.Get "files/runtimes.yaml" | splitList "\n---\n" }}
  {{- $runtime := fromYaml . }}
  {{- $_ := set $runtime.spec "image" (include "finetune.image" (list $ ($runtime.spec.image | splitList ":" | first))) }}
  {{- with $secrets }}
    {{- $_ := merge $runtime.spec (dict "podTemplate" (dict "spec" (dict "imagePullSecrets" .))) }}
  {{- end }}
  {{- if eq $.Values.runtimeUser false }}
    {{- $_ := unset $runtime.spec.podTemplate.spec "securityContext" }}
  {{- end }}
  {{- $_ := set $bundled $runtime.metadata.name $runtime }}
{{- end }}

{{- range $name, $spec := $specs }}
  {{- if not (or $spec.image (hasKey $bundled $name)) }}
    {{- fail (printf "runtimes.%s needs an image, since it is none of the bundled runtimes (%s)" $name (keys $bundled | sortAlpha | join ", ")) }}
  {{- end }}
{{- end }}

{{- $enabled := list }}
{{- range $name, $runtime := $bundled }}
  {{- if not (has $name $disabled) }}
    {{- $enabled = append $enabled $runtime }}
  {{- end }}
{{- end }}

{{- $defaults := dict }}
{{- range $name := keys $bundled $specs | uniq | sortAlpha }}
  {{- $spec := dict }}
  {{- range $layer := list (dig $name "spec" dict $bundled) (dig $name dict $specs) }}
    {{- range $field, $value := $layer }}{{ $_ := set $spec $field $value }}{{ end }}
  {{- end }}
  {{- if and $spec.default (not (has $name $disabled)) }}
    {{- $device := $spec.accelerator | default "the CPU" }}
    {{- with get $defaults $device }}
      {{- fail (printf "runtimes: %s and %s are each the default for %s. Set default: false on one" . $name $device) }}
    {{- end }}
    {{- $_ := set $defaults $device $name }}
  {{- end }}
{{- end }}

{{- if .Values.installRuntimes }}
  {{- dict "runtimes" $enabled "runtimeSpecs" $specs "disabledRuntimes" $disabled | toYaml }}
{{- else if or .Values.runtimes $secrets }}
  {{- fail "runtimes and images.runtimePullSecrets need installRuntimes: set them in the release that installs the runtimes" }}
{{- end }}
{{- end }}
