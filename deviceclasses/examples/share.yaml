# Two containers on one GPU, each with a 3Gi share of its own. Needs the gate DRAConsumableCapacity.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: share
spec:
  spec:
    devices:
      requests:
        - name: first
          exactly:
            deviceClassName: gpu.dra.internal
            capacity:
              requests:
                memory: 3Gi
        - name: second
          exactly:
            deviceClassName: gpu.dra.internal
            capacity:
              requests:
                memory: 3Gi
      constraints:
        - matchAttribute: gpu.dra.internal/uuid
---
apiVersion: v1
kind: Pod
metadata:
  name: share
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: share
  containers:
    - name: first
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
            request: first
    - name: second
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
            request: second
