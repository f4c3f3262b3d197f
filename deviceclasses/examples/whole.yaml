# One whole GPU: ask for no amounts.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.dra.internal
---
apiVersion: v1
kind: Pod
metadata:
  name: whole
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: whole
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
