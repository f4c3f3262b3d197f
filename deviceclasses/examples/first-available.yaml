# A Hopper GPU if there is one, or else two of any kind.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: first-available
spec:
  spec:
    devices:
      requests:
        - name: gpu
          firstAvailable:
            - name: hopper
              deviceClassName: gpu.dra.internal
              selectors:
                - cel:
                    expression: device.attributes["gpu.dra.internal"].architecture == "Hopper"
            - name: any-two
              deviceClassName: gpu.dra.internal
              count: 2
---
apiVersion: v1
kind: Pod
metadata:
  name: first-available
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: first-available
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        claims:
          - name: gpu
