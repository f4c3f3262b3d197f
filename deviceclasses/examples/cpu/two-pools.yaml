# One pod with 3 cores of its own and 4 CPUs' worth of time. One container cannot have both.
# Pools do not lower the node's allocatable CPU, so each container repeats its amount in requests.cpu. With two
# threads to a core, write twice the number of cores there, or leave that to the webhook.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: two-pools
spec:
  spec:
    devices:
      requests:
        - name: cores
          exactly:
            deviceClassName: exclusive.cpu.dra.internal
            capacity:
              requests:
                cpu: 3
        - name: time
          exactly:
            deviceClassName: shared.cpu.dra.internal
            capacity:
              requests:
                cpu: 4
---
apiVersion: v1
kind: Pod
metadata:
  name: two-pools
spec:
  resourceClaims:
    - name: cpus
      resourceClaimTemplateName: two-pools
  containers:
    - name: fast
      image: ubuntu:24.04
      command: [sh, -c, "echo $CMK_CPUS_ASSIGNED; cat /etc/dra-cpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        requests:
          cpu: 3
        claims:
          - name: cpus
            request: cores
    - name: batch
      image: ubuntu:24.04
      command: [sh, -c, "echo $CMK_CPUS_ASSIGNED; cat /etc/dra-cpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        requests:
          cpu: 4
        claims:
          - name: cpus
            request: time
