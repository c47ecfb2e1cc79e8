{{- /* A template, because Helm never upgrades what is in crds/. */ -}}
{{ .Files.Get "files/crds.yaml" }}
