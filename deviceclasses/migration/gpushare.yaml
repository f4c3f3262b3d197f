# Written for gpushare: two containers on one GPU, with 3 GiB and 2 GiB.
apiVersion: v1
kind: Pod
metadata:
  name: gpushare
spec:
  containers:
    - name: first
      image: ubuntu:24.04
      command: [sh, -c, "env | grep ALIYUN; trap exit TERM; sleep inf & wait"]
      resources:
        limits:
          aliyun.com/gpu-mem: 3
    - name: second
      image: ubuntu:24.04
      command: [sh, -c, "env | grep ALIYUN; trap exit TERM; sleep inf & wait"]
      resources:
        limits:
          aliyun.com/gpu-mem: 2
