apiVersion: v2
name: willis
description: Trains and compares medical image segmentation networks on a lab's GPUs.
type: application
version: 0.1.0
appVersion: 0.1.0
# For a Job's success policy.
kubeVersion: ">=1.31.0-0"
