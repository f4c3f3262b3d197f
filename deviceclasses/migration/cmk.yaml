# Written for CMK: one physical core. It needs an exclusive CPU pool.
apiVersion: v1
kind: Pod
metadata:
  name: cmk
spec:
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "grep Cpus_allowed_list /proc/self/status; trap exit TERM; sleep inf & wait"]
      resources:
        limits:
          cmk.intel.com/exclusive-cores: 1
