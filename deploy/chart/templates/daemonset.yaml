{{- $pluginDir := clean (print .Values.kubeletDir "/plugins/gpu.dra.internal") }}
{{- $registryDir := clean (print .Values.kubeletDir "/plugins_registry") -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "driver.pluginName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "driver.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "driver.selectorLabels" . | nindent 6 }}
      app.kubernetes.io/component: plugin
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        {{- include "driver.labels" . | nindent 8 }}
        app.kubernetes.io/component: plugin
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "driver.pluginName" . }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      tolerations: {{ toJson .Values.tolerations }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      affinity: {{ toJson .Values.affinity }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      # To see which processes use the GPUs, and to end one that takes other shares' memory.
      hostPID: true
      enableServiceLinks: false
      containers:
        - name: plugin
          image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - plugin
            - --host-root=/host
            - {{ print "--driver-root=" .Values.driverRoot | quote }}
            - {{ print "--kubelet-dir=" .Values.kubeletDir | quote }}
            - --slots={{ .Values.slots }}
            - --placeholders={{ include "driver.placeholders" . }}
            - --over-limit={{ .Values.overLimit }}
            - --log-level={{ .Values.logLevel }}
            - --http-address=:{{ .Values.httpPort }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: DRA_GPU_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: http
              containerPort: {{ .Values.httpPort }}
          # Without persistence mode, NVML can take many seconds for each GPU.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 30
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            # NVML must be able to open every GPU's device node.
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            # The whole root, with propagation: a driver may be installed or mounted after this pod starts.
            - name: host
              mountPath: /host
              readOnly: true
              mountPropagation: HostToContainer
            # The same paths as on the host, because the kubelet and the runtime are told of them.
            - name: plugin
              mountPath: {{ quote $pluginDir }}
            - name: registry
              mountPath: {{ quote $registryDir }}
            - name: cdi
              mountPath: /var/run/cdi
      volumes:
        - name: host
          hostPath: {path: /, type: Directory}
        - name: plugin
          hostPath: {path: {{ quote $pluginDir }}, type: DirectoryOrCreate}
        - name: registry
          hostPath: {path: {{ quote $registryDir }}, type: Directory}
        - name: cdi
          hostPath: {path: {{ quote .Values.cdiDir }}, type: DirectoryOrCreate}
