# A manifest written for the device plugin. Needs the gate DRAExtendedResource.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource
spec:
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; cat /etc/dra-gpu/grants/*; trap exit TERM; sleep inf & wait"]
      resources:
        limits:
          nvidia.com/gpu: 1
