apiVersion: v1
kind: Service
metadata:
  name: etcd-service
  namespace: elastic-job
spec:
  clusterIP: None
  selector: {app: etcd}
---
apiVersion: v1
kind: Pod
metadata:
  name: etcd
  namespace: elastic-job
  labels: {app: etcd}
spec:
  containers:
    - name: etcd
      # PyTorch's rendezvous speaks the v2 API, which etcd 3.6 has dropped.
      image: quay.io/coreos/etcd:v3.5.17
      command: [etcd]
      args:
        - --data-dir=/tmp/etcd
        - --enable-v2
        - --listen-client-urls=http://0.0.0.0:2379
        - --advertise-client-urls=http://etcd-service:2379
      readinessProbe:
        tcpSocket: {port: 2379}
        periodSeconds: 1
