# A monitoring pod on each node, with every GPU, however full or sick. It is charged nothing and limited by
# nothing. On a node without GPUs it stays Pending: add a nodeSelector if you have such nodes.
apiVersion: v1
kind: Namespace
metadata:
  name: gpu-admin
  labels:
    resource.kubernetes.io/admin-access: "true"
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: admin
  namespace: gpu-admin
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            # Unlike gpu.dra.internal, this class also has GPUs that are in MIG mode or out of service.
            deviceClassName: admin.gpu.dra.internal
            allocationMode: All
            adminAccess: true
            # Even admin access must fit, and only nothing fits on a full GPU.
            capacity:
              requests:
                memory: 0
                slots: 0
            tolerations:
              - operator: Exists
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: admin
  namespace: gpu-admin
spec:
  selector:
    matchLabels: {app: admin}
  template:
    metadata:
      labels: {app: admin}
    spec:
      tolerations:
        - key: nvidia.com/gpu
          operator: Exists
      resourceClaims:
        - name: gpu
          resourceClaimTemplateName: admin
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
          resources:
            claims:
              - name: gpu
