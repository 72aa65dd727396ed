apiVersion: v2
name: tokenway
description: A router between clients and LLM engines
version: 0.1.0
appVersion: 0.1.0
# The preStop hook is the kubelet's own sleep.
kubeVersion: ">=1.30.0-0"
