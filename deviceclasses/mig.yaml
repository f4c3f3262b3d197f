# The chart installs this class: the MIG instances that exist on the nodes. Select a size by `profile`.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.dra.internal
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.dra.internal" && device.attributes["gpu.dra.internal"].type == "mig"
