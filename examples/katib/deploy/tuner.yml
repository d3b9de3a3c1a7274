# As the project's users install it. muster puts this commit's image in the place of the public one.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tuner
spec:
  selector:
    matchLabels: {app: tuner}
  template:
    metadata:
      labels: {app: tuner}
    spec:
      containers:
        - name: tuner
          image: ghcr.io/example/tuner:latest
          readinessProbe: {tcpSocket: {port: 8080}, periodSeconds: 1}
---
apiVersion: v1
kind: Service
metadata:
  name: tuner
spec:
  clusterIP: None
  selector: {app: tuner}
  ports: [{port: 8080}]
