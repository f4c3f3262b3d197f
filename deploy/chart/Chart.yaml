apiVersion: v2
name: dra-gpu-driver
description: A Dynamic Resource Allocation driver that shares NVIDIA GPUs
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.34.0-0"
