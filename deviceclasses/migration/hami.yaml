# Written for HAMi. The init container borrows the app's share, and the sidecar gets its own.
apiVersion: v1
kind: Pod
metadata:
  name: hami
  annotations:
    nvidia.com/use-gputype: A10,H100
spec:
  initContainers:
    - name: sidecar
      restartPolicy: Always
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi; trap exit TERM; sleep inf & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 2000
          nvidia.com/gpucores: 10
    - name: warm-up
      image: ubuntu:24.04
      command: [nvidia-smi]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 3000
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi; trap exit TERM; sleep inf & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
          nvidia.com/gpumem: 4000
          nvidia.com/gpucores: 40
