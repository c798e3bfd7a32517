# An hourly forecast. The job file is the ConfigMap dfactor-job, and its stores are s3:// URLs.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: dfactor-forecast
spec:
  schedule: "5 * * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 # The next run catches up.
      activeDeadlineSeconds: 3000
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          volumes:
            - name: job
              configMap: {name: dfactor-job}
            - name: scratch
              emptyDir: {}
          containers:
            - name: forecast
              image: dfactor:0.2.0
              args: [dfactor, forecast, /job/job.toml]
              envFrom:
                - secretRef: {name: dfactor-storage}
              resources:
                requests: {cpu: "2", memory: 4Gi}
                limits: {memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: job, mountPath: /job, readOnly: true}
                - {name: scratch, mountPath: /tmp}
