# The chart installs this class: whole physical cores of a CPU pool, which nothing else runs on.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: exclusive.cpu.dra.internal
spec:
  selectors:
    - cel:
        expression: device.driver == "cpu.dra.internal" && device.attributes["cpu.dra.internal"].type == "exclusive"
