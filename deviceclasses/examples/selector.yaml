# A GPU chosen by its attributes: compute capability 8.0 or newer, and more than 20Gi.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: selector
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.dra.internal
            selectors:
              - cel:
                  expression: >-
                    !device.attributes["gpu.dra.internal"].cudaComputeCapability.isLessThan(semver("8.0.0"))
                    && device.capacity["gpu.dra.internal"].memory.isGreaterThan(quantity("20Gi"))
---
apiVersion: v1
kind: Pod
metadata:
  name: selector
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: selector
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
