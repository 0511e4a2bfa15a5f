apiVersion: v2
name: tandem
description: An LLM inference server that gives one request one answer
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
