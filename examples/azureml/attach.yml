namespace: ml-jobs
default_instance_type: small_instance
instance_types:
  - name: small_instance
    resources:
      requests: {cpu: 1, memory: 2Gi}
  - name: large_instance
    resources:
      requests: {cpu: 2, memory: 8Gi}
