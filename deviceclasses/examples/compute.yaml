# A share with 4Gi of memory and 25% of the compute. Needs the gate DRAConsumableCapacity.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: compute
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.dra.internal
            capacity:
              requests:
                memory: 4Gi
                compute: 25
---
apiVersion: v1
kind: Pod
metadata:
  name: compute
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: compute
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
