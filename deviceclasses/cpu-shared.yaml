# The chart installs this class: time on the CPUs of a shared pool.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: shared.cpu.dra.internal
spec:
  selectors:
    - cel:
        expression: device.driver == "cpu.dra.internal" && device.attributes["cpu.dra.internal"].type == "shared"
