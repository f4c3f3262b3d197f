# The chart installs this class, for admin access: every card, also those in MIG mode or out of service.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: admin.gpu.dra.internal
spec:
  selectors:
    - cel:
        expression: device.driver == "gpu.dra.internal" && device.attributes["gpu.dra.internal"].type in ["gpu", "mig-parent", "unavailable"]
