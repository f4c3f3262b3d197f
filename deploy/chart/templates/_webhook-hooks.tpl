{{/*
A hook fails closed only where its match conditions prove that the object is for these drivers. A pod names its
claims, and a claim its class, with no hint of the driver behind them, so the hooks for those fail open.
*/}}
{{- define "webhook.configurations" -}}
{{- $ours := `[request.kind.kind == "ResourceClaim" ? object.spec : object.spec.spec].exists(spec, spec.?devices.?requests.orValue([]).exists(r, (r.?firstAvailable.orValue([]) + (has(r.exactly) ? [r.exactly] : [])).exists(ask, ask.?deviceClassName.orValue("").endsWith(".dra.internal"))))` }}
{{- $isNew := `oldObject == null || object.spec != oldObject.spec` }}
{{- $notOwn := printf `request.userInfo.username != "system:serviceaccount:%s:%s"` .root.Release.Namespace .name }}
{{- $claims := dict "groups" (list "resource.k8s.io") "resources" (list "resourceclaims" "resourceclaimtemplates") }}
{{- $ownClaims := dict "is-new" $isNew "not-by-the-webhook" $notOwn "names-our-class" $ours }}
{{- $otherClaims := dict "is-new" $isNew "not-by-the-webhook" $notOwn "names-another-class" (printf "!%s" $ours) }}
{{- $workloads := dict "groups" (list "apps" "batch") "resources" (list "deployments" "statefulsets" "daemonsets" "jobs" "cronjobs") }}
{{- $pods := dict "groups" (list "") "resources" (list "pods") "operations" (list "CREATE") -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .name }}
  labels:
    {{- include "driver.labels" .root | nindent 4 }}
  annotations: {{ toJson .annotations }}
webhooks:
  - name: convert.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/mutate" "policy" "Fail") $pods .) | nindent 4 }}
    # Other webhooks may add containers.
    reinvocationPolicy: IfNeeded
    {{- include "webhook.oldResources" "object.spec" | nindent 4 }}
  - name: pods.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/mutate" "policy" "Ignore" "operations" (list "CREATE" "UPDATE")) $pods .) | nindent 4 }}
    reinvocationPolicy: IfNeeded
    matchConditions:
      - name: has-claims
        expression: size(object.spec.?resourceClaims.orValue([])) > 0
      # The hook above does all that this one would for a pod that it converts.
      - name: is-new-or-applied-again
        expression: >-
          oldObject == null ? !object.metadata.?labels[?"dra.internal/converted"].hasValue() : object.spec != oldObject.spec
  - name: claims.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/mutate" "policy" "Fail" "conditions" $ownClaims) $claims .) | nindent 4 }}
  - name: other-claims.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/mutate" "policy" "Ignore" "conditions" $otherClaims) $claims .) | nindent 4 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ .name }}
  labels:
    {{- include "driver.labels" .root | nindent 4 }}
  annotations: {{ toJson .annotations }}
webhooks:
  - name: claims.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/validate" "policy" "Fail" "conditions" $ownClaims) $claims .) | nindent 4 }}
  - name: other-claims.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/validate" "policy" "Ignore" "conditions" $otherClaims) $claims .) | nindent 4 }}
  # Only warns: the refusal of a workload's pods would otherwise show only in its events.
  - name: workloads.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/validate" "policy" "Ignore") $workloads .) | nindent 4 }}
    {{- include "webhook.oldResources" "object.spec.?jobTemplate.orValue(object).spec.template.spec" | nindent 4 }}
  # The chart's own classes are created before the webhook runs.
  - name: classes.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/validate" "policy" "Ignore" "conditions" (dict "is-new" $isNew) "resources" (list "deviceclasses")) $claims .) | nindent 4 }}
  # Without it, the plugin still refuses a partial All.
  - name: allocations.dra.internal
    {{- include "webhook.hook" (merge (dict "path" "/validate" "policy" "Ignore" "resources" (list "resourceclaims/status") "operations" (list "UPDATE")) $claims .) | nindent 4 }}
    matchConditions:
      - name: gets-gpus
        expression: >-
          !oldObject.?status.?allocation.hasValue()
          && object.?status.?allocation.?devices.?results.orValue([]).exists(r, r.driver == "gpu.dra.internal")
      - name: wants-all
        expression: >-
          object.spec.?devices.?requests.orValue([]).exists(r,
            r.?exactly.?allocationMode.orValue("") == "All"
            || r.?firstAvailable.orValue([]).exists(ask, ask.?allocationMode.orValue("") == "All"))
{{- end }}

{{- define "webhook.hook" -}}
admissionReviewVersions: [v1]
sideEffects: NoneOnDryRun
failurePolicy: {{ .policy }}
timeoutSeconds: {{ eq .policy "Fail" | ternary 10 3 }}
clientConfig:
  service: {namespace: {{ quote .root.Release.Namespace }}, name: {{ .name }}, path: {{ .path }}}
  {{- with .caBundle }}
  caBundle: {{ b64enc . }}
  {{- end }}
rules:
  - apiGroups: {{ toJson .groups }}
    apiVersions: [v1]
    operations: {{ .operations | default (list "CREATE" "UPDATE") | toJson }}
    resources: {{ toJson .resources }}
{{- with .conditions }}
matchConditions:
  {{- range $name, $expression := . }}
  - name: {{ $name }}
    expression: {{ quote $expression }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes the CEL for a pod spec. Zero asks for nothing, except that HAMi takes `gpumem: 0` alone for a whole GPU. */}}
{{- define "webhook.oldResources" -}}
namespaceSelector:
  matchLabels:
    dra.internal/convert: "true"
matchConditions:
  - name: has-old-resources
    expression: >-
      [{{ . }}].exists(pod,
        (pod.?containers.orValue([]) + pod.?initContainers.orValue([])).exists(c,
          [c.?resources.?limits.orValue({}), c.?resources.?requests.orValue({})].exists(amounts,
            amounts.exists(name,
              name.matches("^(aliyun.com/gpu-|tencent.com/vcuda-|nvidia.com/gpu|nvidia.com/priority|cmk.intel.com/)")
              && (amounts[name] != "0" || name.startsWith("nvidia.com/gpu") && !("nvidia.com/gpu" in amounts))))))
{{- end }}
