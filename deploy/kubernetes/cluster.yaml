# A cluster for the Dask operator. It speaks only TLS, and only to pods labelled app=dfactor.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: dfactor
  labels: {app: dfactor} # The operator copies these to the pods.
spec:
  scheduler:
    spec:
      automountServiceAccountToken: false
      securityContext: &unprivileged {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      volumes: &volumes
        - name: tls
          secret: {secretName: dfactor-tls, defaultMode: 288} # 0440
        - name: scratch
          emptyDir: {}
      containers:
        - name: scheduler
          image: &image dfactor:0.2.0
          args: [dask, scheduler, --protocol, tls, --dashboard-address, "127.0.0.1:8787"]
          env: &env
            - {name: DASK_CONFIG, value: /tls/dask.yaml}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: scratch, mountPath: /tmp}
    service:
      type: ClusterIP
      selector: {dask.org/cluster-name: dfactor, dask.org/component: scheduler}
      ports:
        - {name: tcp-comm, port: 8786, protocol: TCP, targetPort: tcp-comm}
  worker:
    replicas: 4
    spec:
      automountServiceAccountToken: false
      securityContext: *unprivileged
      volumes: *volumes
      containers:
        - name: worker
          image: *image
          args:
            - dask
            - worker
            - tls://dfactor-scheduler:8786
            - --name=$(DASK_WORKER_NAME)
            - --nthreads=2
            - --dashboard-address=127.0.0.1:0
          env: *env
          envFrom:
            - secretRef: {name: dfactor-storage, optional: true}
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext: *confined
          volumeMounts: *mounts
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dfactor
spec:
  podSelector:
    matchLabels: {dask.org/cluster-name: dfactor}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: dfactor}
