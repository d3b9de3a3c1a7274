apiVersion: batch/v1
kind: Job
metadata:
  name: grid
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: trainer
          image: ghcr.io/example/trainer:latest
          command: [python3, /app/trainer.py, grid]
