# Written for gpu-manager: 30% of a GPU, and 30 blocks of 256 MiB.
apiVersion: v1
kind: Pod
metadata:
  name: gpu-manager
spec:
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi; trap exit TERM; sleep inf & wait"]
      resources:
        limits:
          tencent.com/vcuda-core: 30
          tencent.com/vcuda-memory: 30
