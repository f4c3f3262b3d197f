# Two pods use one claim, and so one 8Gi share between them. Without the gate DRAConsumableCapacity
# they get one whole GPU between them.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-claim
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.dra.internal
          capacity:
            requests:
              memory: 8Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shared-claim
spec:
  replicas: 2
  selector:
    matchLabels: {app: shared-claim}
  template:
    metadata:
      labels: {app: shared-claim}
    spec:
      resourceClaims:
        - name: gpu
          resourceClaimName: shared-claim
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
          resources:
            claims:
              - name: gpu
