apiVersion: elastic.pytorch.org/v1alpha1
kind: ElasticJob
metadata:
  name: test-{SHA}
  namespace: elastic-job
spec:
  rdzvEndpoint: "{TCP_ADDRESS}"
  minReplicas: 2
  maxReplicas: 2
  replicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: ExitCode
      template:
        apiVersion: v1
        kind: Pod
        spec:
          containers:
            - name: test
              image: pytorch/pytorch:{PYTORCH_VERSION}.0-cuda12.8-cudnn9-runtime
              command:
                - bash
                - -ce
                - |
                  python -c "import coverage, etcd" || pip install coverage python-etcd
                  python -m torch.distributed.run --nnodes=2 --nproc_per_node=1 \
                    --rdzv_id=test-{SHA} --rdzv_backend=etcd --rdzv_endpoint={TCP_ADDRESS} \
                    -m coverage run --source trainer check_training.py
                  echo END_TOKEN
                  base64 < .coverage
              resources:
                limits:
                  nvidia.com/gpu: {NUM_GPUS}
