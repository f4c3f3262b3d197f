{{- if .Values.deviceClass.create -}}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.dra.internal
  labels:
    {{- include "driver.labels" . | nindent 4 }}
spec:
  {{- with .Values.deviceClass.extendedResourceName }}
  extendedResourceName: {{ quote . }}
  {{- end }}
  selectors:
    - cel:
        expression: device.driver == "gpu.dra.internal" && device.attributes["gpu.dra.internal"].type == "gpu"
{{- range $class := list
  (list "mig.dra.internal" "gpu" `== "mig"`)
  (list "admin.gpu.dra.internal" "gpu" `in ["gpu", "mig-parent", "unavailable"]`)
  (list "exclusive.cpu.dra.internal" "cpu" `== "exclusive"`)
  (list "shared.cpu.dra.internal" "cpu" `== "shared"`)
}}
{{- $driver := print (index $class 1) ".dra.internal" | quote }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ first $class }}
  labels:
    {{- include "driver.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == {{ $driver }} && device.attributes[{{ $driver }}].type {{ last $class }}
{{- end }}
{{- end }}
