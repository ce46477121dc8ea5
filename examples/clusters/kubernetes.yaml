# Two nodes on any Kubernetes cluster. Put in your image and your bucket, then: kubectl apply -f kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: vbtrain
spec:
  clusterIP: None  # gives each pod a name in the cluster's DNS
  publishNotReadyAddresses: true
  selector: {job-name: vbtrain}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: vbtrain
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 20
  podFailurePolicy:
    rules:  # status 2 is bad input, which another try would not mend
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
  template:
    spec:
      subdomain: vbtrain
      restartPolicy: Never
      terminationGracePeriodSeconds: 120  # time to save after SIGTERM
      containers:
        - name: node
          image: registry.example.com/my-project:1  # has vbtrain with `buckets`, your code and config.yaml
          command: [vbtrain, run, config.yaml, "output=s3://BUCKET/runs/a", --resume]
          env:
            - {name: PET_NNODES, value: "2"}
            - {name: PET_MASTER_ADDR, value: vbtrain-0.vbtrain}
          envFrom:
            - secretRef: {name: bucket-credentials}
          resources:
            limits: {nvidia.com/gpu: "1"}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
