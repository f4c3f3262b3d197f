# The chart installs this class. Copy it to make narrower ones, and keep the test of `type`: the slices
# also hold placeholder devices, which are not GPUs.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.dra.internal
spec:
  extendedResourceName: nvidia.com/gpu
  selectors:
    - cel:
        expression: device.driver == "gpu.dra.internal" && device.attributes["gpu.dra.internal"].type == "gpu"
