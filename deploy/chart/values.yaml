image:
  # Build deploy/Containerfile, push it to your registry, and name it here.
  repository: localhost/dra-gpu-driver
  # Empty for the chart's appVersion. Quote a tag that is all digits.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where the NVIDIA driver is installed on the nodes: / for host packages, /run/nvidia/driver for the
# GPU Operator, /home/kubernetes/bin/nvidia on GKE.
driverRoot: /
kubeletDir: /var/lib/kubelet
cdiDir: /var/run/cdi

# The most shares that one GPU holds.
slots: 16
# auto, on or off. Without placeholder devices, the 1.34 scheduler blocks nodes and can crash.
placeholders: auto
# kill or report: what happens to a process that gets past its limit and keeps other shares' memory.
overLimit: kill
logLevel: info
# For /metrics, /healthz and /readyz.
httpPort: 8080
# More flags for `dra-gpu-driver plugin`.
extraArgs: []

deviceClass:
  create: true
  # Pods that ask for this resource get whole GPUs, where the gate DRAExtendedResource is on. Empty for none.
  extendedResourceName: nvidia.com/gpu

priorityClassName: system-node-critical
# Everywhere by default: pods cannot end on a node that the plugin was evicted from, and on a node without
# GPUs it is idle.
tolerations:
  - operator: Exists
nodeSelector:
  kubernetes.io/os: linux
affinity: {}
podAnnotations: {}
podLabels: {}
resources:
  requests:
    cpu: 10m
    memory: 128Mi

# The web UI and the cluster's metrics. Callers sign in with a Kubernetes token.
dashboard:
  enabled: true
  port: 8787
  # A kubernetes.io/tls Secret. Without one, it serves plain HTTP: use a port-forward, or TLS in front.
  tlsSecret: ""
  # Where history comes from, such as http://prometheus-operated.monitoring:9090. Empty keeps it in memory.
  prometheusUrl: ""
  # More flags for `dra-gpu-driver dashboard`, and volumes for the files that they name.
  extraArgs: []
  extraVolumes: []
  extraVolumeMounts: []
  tolerations: []
  nodeSelector:
    kubernetes.io/os: linux
  resources:
    requests:
      cpu: 50m
      memory: 128Mi

monitoring:
  # These two need the Prometheus Operator's CRDs.
  serviceMonitors: false
  alerts: false
  # A ConfigMap that Grafana's sidecar picks up.
  grafanaDashboard: false
  # For all three, such as {release: kube-prometheus-stack}.
  labels: {}
  interval: 30s
