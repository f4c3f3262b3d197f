# From the 8 cores of the pool "dataplane", one pod gets 3 and another 5.
# Pools do not lower the node's allocatable CPU, so each container repeats its amount in requests.cpu. With two
# threads to a core, write twice the number of cores there, or leave that to the webhook.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: three-cores
spec:
  spec:
    devices:
      requests:
        - name: cores
          exactly:
            deviceClassName: exclusive.cpu.dra.internal
            selectors:
              - cel:
                  expression: device.attributes["cpu.dra.internal"].pool == "dataplane"
            capacity:
              requests:
                cpu: 3
---
apiVersion: v1
kind: Pod
metadata:
  name: three-cores
spec:
  resourceClaims:
    - name: cpus
      resourceClaimTemplateName: three-cores
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "echo $CMK_CPUS_ASSIGNED; cat /etc/dra-cpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        requests:
          cpu: 3
        claims:
          - name: cpus
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: five-cores
spec:
  spec:
    devices:
      requests:
        - name: cores
          exactly:
            deviceClassName: exclusive.cpu.dra.internal
            selectors:
              - cel:
                  expression: device.attributes["cpu.dra.internal"].pool == "dataplane"
            capacity:
              requests:
                cpu: 5
---
apiVersion: v1
kind: Pod
metadata:
  name: five-cores
spec:
  resourceClaims:
    - name: cpus
      resourceClaimTemplateName: five-cores
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "echo $CMK_CPUS_ASSIGNED; cat /etc/dra-cpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        requests:
          cpu: 5
        claims:
          - name: cpus
