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
{{- range $name, $test := dict "mig.dra.internal" `== "mig"` "admin.gpu.dra.internal" `in ["gpu", "mig-parent", "unavailable"]` }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "driver.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.dra.internal" && device.attributes["gpu.dra.internal"].type {{ $test }}
{{- end }}
{{- end }}
