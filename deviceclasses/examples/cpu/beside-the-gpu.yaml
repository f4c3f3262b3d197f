# A share of a GPU, and 2 cores on the same NUMA node.
# Pools do not lower the node's allocatable CPU, so each container repeats its amount in requests.cpu. With two
# threads to a core, write twice the number of cores there, or leave that to the webhook.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: beside-the-gpu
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
        - name: cores
          exactly:
            deviceClassName: exclusive.cpu.dra.internal
            capacity:
              requests:
                cpu: 2
      constraints:
        - matchAttribute: resource.kubernetes.io/numaNode
---
apiVersion: v1
kind: Pod
metadata:
  name: beside-the-gpu
spec:
  resourceClaims:
    - name: both
      resourceClaimTemplateName: beside-the-gpu
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "echo $CMK_CPUS_ASSIGNED; cat /etc/dra-cpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        requests:
          cpu: 2
        claims:
          - name: both
