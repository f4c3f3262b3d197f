# Every GPU of a node. While some are in use, the pod does not start.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: all
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.dra.internal
            allocationMode: All
---
apiVersion: v1
kind: Pod
metadata:
  name: all
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: all
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
